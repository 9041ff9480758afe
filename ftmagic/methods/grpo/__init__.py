"""GRPO, which samples completions and learns from the rewards that they earn."""
