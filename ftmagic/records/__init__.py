"""Plain data that the kernel and the worker share."""
