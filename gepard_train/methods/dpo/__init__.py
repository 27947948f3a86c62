"""DPO: sample rollouts, score them, pair good ones with bad ones, and train on the pairs."""
