"""From a run to something that can be served."""
