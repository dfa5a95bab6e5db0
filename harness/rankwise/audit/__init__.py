"""`rankwise audit`: run a training script several times, and hold what it did against named checks."""
