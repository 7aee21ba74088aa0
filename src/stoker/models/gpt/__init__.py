"""stoker's own GPT, in the architectures that transformers also loads."""
