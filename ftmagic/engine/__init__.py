"""The training loop that every method runs on, its fast path, and the trial step."""
