"""Text encoders, for classification and embeddings. They are stored in sentence-transformers' folder format."""
