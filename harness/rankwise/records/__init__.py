"""Values that are stored or passed between processes. Nothing here imports torch."""
