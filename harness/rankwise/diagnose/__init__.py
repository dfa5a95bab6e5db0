"""`rankwise explain`: find the cause of a failed verdict."""
