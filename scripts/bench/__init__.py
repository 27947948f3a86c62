"""`make bench`: our speed beside that of the published recipe, written plainly."""
