"""Answers for the rows of a table, in the form that the training answers had."""
