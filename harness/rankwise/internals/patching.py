"""Replace a function for the rest of the process's life, in a way that Dynamo does not notice."""

import functools
from collections.abc import Callable
from typing import Any

import torch

# Dynamo would have to model whatever a wrapper's closure holds, so that holds only a position in this list.
_arounds: list[Callable[..., Any]] = []


def wrap(owner: object, name: str, around: Callable[..., Any]) -> Callable[..., Any]:
    """Have `owner.name(...)` call `around(original, ...)`, except as Dynamo traces it. Returns the new function."""
    original = getattr(owner, name)
    position = len(_arounds)
    _arounds.append(around)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        return _arounds[position](original, *args, **kwargs)

    setattr(owner, name, wrapper)
    return wrapper
