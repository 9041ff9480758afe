"""Decisions with their reasons, as pure functions of recorded facts."""
