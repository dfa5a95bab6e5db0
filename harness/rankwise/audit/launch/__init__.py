"""Starts, watches and ends the user's command, and keeps the user's files as they were. It imports no torch."""
