"""Image classifiers: a small convolutional network, GPT-2 blocks over patches, and Hugging Face models."""
