"""`rankwise ops`: one engine, and three sources of trials that it holds against plain tensors."""
