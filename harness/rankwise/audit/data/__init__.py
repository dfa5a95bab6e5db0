"""The rows and the epochs of a run."""
