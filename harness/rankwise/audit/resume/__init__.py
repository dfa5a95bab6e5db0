"""Find a save, and start the script again on it."""
