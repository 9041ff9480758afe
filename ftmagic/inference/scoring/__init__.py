"""How good answers are: metrics with their intervals, and what to hold them against."""
