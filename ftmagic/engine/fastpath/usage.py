"""Which techniques have really run. Each notes it as it computes."""

from ftmagic.records.costs import Technique

RAN: set[Technique] = set()
"""Since whoever wants to know cleared it."""
