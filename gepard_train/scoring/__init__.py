"""Judging speech: the panel of judges, the one definition of failure, and the table of results."""
