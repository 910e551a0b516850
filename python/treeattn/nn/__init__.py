"""The torch modules, their losses and their schedule."""
