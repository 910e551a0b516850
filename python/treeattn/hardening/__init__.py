"""From torch modules to the integer parts of a `Model`."""
