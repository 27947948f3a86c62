"""The model, its sequence layout and its files."""
