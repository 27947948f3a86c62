"""The speech that `checkpoint=builtin` learns from, and how it is made."""
