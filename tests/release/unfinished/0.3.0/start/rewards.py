def letters(completions):
    """It tells apart even the answers of a model that has learnt nothing."""
    return [sum(map(ord, str(completion))) % 7 for completion in completions]
