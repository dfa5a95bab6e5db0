"""Collected beside other_module_b.py. Its import has a side effect, as many of torch's test files do."""

import torch

torch.set_default_dtype(torch.float64)
