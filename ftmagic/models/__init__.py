"""A model's files, its architecture, and loading and saving it with adapters."""
