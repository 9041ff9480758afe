MOST = 5


def is_short(completions):
    return [len(text) <= MOST for text in completions]
