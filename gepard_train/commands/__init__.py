"""One thin module for each command. Only this layer knows Hydra."""
