import json

import pytest
import torch

import rankwise
from rankwise.system.origins import Origin, origin_of


@pytest.mark.parametrize(
    ("file", "origin"),
    [
        ("/project/train.py", Origin.USER),
        ("/project/torch/train.py", Origin.USER),
        (f"{rankwise.__path__[0]}_experiments/train.py", Origin.USER),
        (torch.nn.__file__, Origin.TORCH),
        (rankwise.__file__, Origin.RANKWISE),
        (pytest.__file__, Origin.INSTALLED),
        (f"{json.__path__[0]}/../site-packages/mine.py", Origin.INSTALLED),
        ("/usr/lib/python3/dist-packages/yaml/__init__.py", Origin.INSTALLED),
        (json.__file__, Origin.STANDARD_LIBRARY),
        ("<string>", Origin.GENERATED),
    ],
    ids=lambda value: value.name if isinstance(value, Origin) else "",
)
def test_whose_code_a_file_is(file, origin):
    assert origin_of(file) is origin
