"""The machine and the notebook service around it."""
