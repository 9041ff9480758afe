"""Checks: recorded facts in, findings out. One file for each subject."""

# Importing a subject registers its checks.
from ftmagic.checks import (
    adapters,
    checkpointing,
    devices,
    host,
    options,
    precision,
    rows,
    template,
)
from ftmagic.checks.registry import run_checks

__all__ = [
    "adapters", "checkpointing", "devices", "host", "options", "precision", "rows", "run_checks",
    "template",
]  # fmt: skip
