"""Checks: recorded facts in, findings out. One file for each subject."""

from importlib import import_module
from pkgutil import iter_modules

from ftmagic.preflight.checks.registry import run_checks

__all__ = ["run_checks"]

# Importing a subject registers its checks.
for _subject in iter_modules(__path__):
    import_module(f"{__name__}.{_subject.name}")
