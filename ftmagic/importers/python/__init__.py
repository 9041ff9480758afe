"""A training script or notebook, read with `ast` and never run."""
