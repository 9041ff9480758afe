"""Answers from elsewhere than the table: a teacher's, and those of a person who reviews rows."""
