"""Writes a model in the forms in which it is served. What is particular to a task comes from its `ModelKind`."""
