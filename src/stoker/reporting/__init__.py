"""Reads run folders and draws them."""
