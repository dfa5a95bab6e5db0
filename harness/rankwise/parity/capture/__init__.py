"""Read live tensors as pieces, keep them on disk, and gather evidence of what was in effect."""
