"""What a table means, whichever way it arrives. Arrays and lists need only NumPy."""
