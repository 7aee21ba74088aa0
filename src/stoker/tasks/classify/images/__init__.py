"""Images: finding them, decoding them once, and serving them as augmented batches."""
