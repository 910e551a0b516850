"""What the prediction and Cortex-M3 benchmarks share: their cases, and the rivals' models."""
