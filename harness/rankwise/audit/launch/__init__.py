"""Starts the user's command in the sandbox, watches it, and ends it. It imports no torch."""
