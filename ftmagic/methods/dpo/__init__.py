"""DPO, which learns to prefer the better of two answers."""
