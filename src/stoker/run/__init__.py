"""A run folder: how it starts, what makes it the same run, its checkpoints and its logs."""
