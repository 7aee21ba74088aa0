"""Moved to `stoker.runner.launch`."""

from stoker.runner.launch import follow_launcher, launch, local_environment

__all__ = ["follow_launcher", "launch", "local_environment"]
