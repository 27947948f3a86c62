"""GRPO: every step samples from the model as it now is, scores the samples, and learns from the better ones."""
