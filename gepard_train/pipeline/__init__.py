"""From keys to configs, and from stages to recipes and sweeps."""
