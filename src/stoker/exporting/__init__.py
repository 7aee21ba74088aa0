"""Writes a model in the forms in which it is served. Each is loaded again and compared before it takes its name."""
