"""Learns Boolean functions: exactly from a whole table, or so as to generalise from samples."""
