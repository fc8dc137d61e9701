"""What several scripts share: models, prompts, states, and the way in which they time things."""
