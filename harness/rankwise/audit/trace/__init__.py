"""All that crosses between the audit and the script's processes. None of it is a stored format.

The processes leave `messages` for the launcher, and `events` that make a `Trace`.
"""
