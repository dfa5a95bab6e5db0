"""Hold runs, and the replicas within one, against each other."""
