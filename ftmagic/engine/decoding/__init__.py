"""From prompts as tokens to answers as tokens."""
