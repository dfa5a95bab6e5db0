"""Small built-in cases, and the Hugging Face adapter. Each built-in module is a case file."""

BUILT_IN = ("mlp", "llama", "bert", "moco", "slices", "context", "experts")
