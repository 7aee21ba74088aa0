"""Text, tokens and images, addressed by position."""
