"""Supervised fine-tuning, which learns to give the answers in the rows."""
