"""The user's own Trainer and host: inspecting them, and curing what can be cured."""
