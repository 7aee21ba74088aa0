"""Starts or resumes a task, within its budgets of time and memory. Begin with train.py."""
