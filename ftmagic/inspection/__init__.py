"""Reading, curing and trying the user's own Trainer, in the user's own process."""
