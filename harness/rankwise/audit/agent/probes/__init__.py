"""Probes read what the script does, and change none of it."""
