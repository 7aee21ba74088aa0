"""Monitors that measure each step, and the writers that record what they measure."""
