"""The shapes, the rival and the clock of benchmarks/layer.py."""
