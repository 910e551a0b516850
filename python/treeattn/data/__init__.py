"""Readers and the column encoder. Nothing in this package imports torch."""
