"""Overrides change what the script does, as far as the spec of the run asks for it."""
