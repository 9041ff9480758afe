"""The kinds of task: how each is told from the rows, and its metrics and baselines."""
