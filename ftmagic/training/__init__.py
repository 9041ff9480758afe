"""The worker's side: everything that needs torch."""
