"""Discrete steps on hard trees, which csrc/refine implements."""
