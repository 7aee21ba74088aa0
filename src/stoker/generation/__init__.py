"""Generating text with a causal language model: sampling, beams and required keywords."""
