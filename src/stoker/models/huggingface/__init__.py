"""Hugging Face models through the classes of transformers: packed rows, a head on targets only, and adapters."""
