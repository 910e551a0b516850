"""A model as C, as a circuit and as a torch module."""
