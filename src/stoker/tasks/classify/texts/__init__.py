"""Classifying texts: their table, their model, and its recipe."""
