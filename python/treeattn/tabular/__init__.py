"""From a table and a byte budget to the best hard model: the estimators and their search."""
