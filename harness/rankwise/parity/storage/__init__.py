"""Keep a check's tensors on disk, where the ranks share them."""
