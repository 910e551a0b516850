"""Readers of tables and Boolean functions."""
