"""Replace a function for the rest of the process's life, in a way that Dynamo does not notice."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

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


def never_compile(function: Callable[..., Any]) -> None:
    """After a graph break, Dynamo would try to compile a kernel that is written in Python, and all that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
