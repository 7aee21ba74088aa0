"""What the text jobs share."""
