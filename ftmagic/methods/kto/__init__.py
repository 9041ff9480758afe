"""KTO, which learns from single answers that each have a thumbs up or a thumbs down."""
