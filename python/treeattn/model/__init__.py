"""The hardened model. Nothing in this package imports torch."""
