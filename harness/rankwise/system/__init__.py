"""Processes and files. This package imports only the standard library, so every part of rankwise may use it."""
