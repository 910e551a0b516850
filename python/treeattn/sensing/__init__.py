"""The estimators for signals and images."""
