"""What generation knows about keywords: how they are put to a model, found in a text, and required."""
