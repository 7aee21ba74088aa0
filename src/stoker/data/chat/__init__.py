"""Conversations and preference pairs: from the rows of a file to tokens with their targets."""
