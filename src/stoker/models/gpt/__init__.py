"""stoker's own GPT, in the layouts that transformers also loads."""
