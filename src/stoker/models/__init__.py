"""Models, their folders, and decoding."""
