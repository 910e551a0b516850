"""A model as C99. `header` puts the file together, and `lowering` is what both forms start from."""
