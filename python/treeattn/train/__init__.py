"""From data to a trained layer, and from there to the best hard model."""
