"""Work for the ranks of a `Runner`: one row of the matrix, real or simulated."""

import torch

from matrix import hooks_of
from rankwise.internals import hollow
from rankwise.parity.case import Case
from rankwise.runner.tasks import check_parity


def check_row(cell, _, recipe, context):
    """In a simulation, no float is computed, however small the model is."""
    torch.backends.mkldnn.enabled = False  # Its scratch for a bfloat16 product is larger than these models.
    hollow.stop_computing_floats()
    return check_parity(Case(**hooks_of(cell, context.config.rank)), recipe, context)
