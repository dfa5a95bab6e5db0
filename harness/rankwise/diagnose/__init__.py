"""From a failed verdict to its cause."""
