"""Devices, ranks, random state, files and errors."""
