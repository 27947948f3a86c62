"""DPO: rollouts, their scores, pairs of them, and the objective that trains on the pairs."""
