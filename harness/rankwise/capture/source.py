"""Tell the user's source files from libraries, and find the line that stands for a module."""

import functools
import inspect
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from rankwise.system.origins import Origin, origin_of

PACKAGE = str(Path(__file__).parents[1])


def is_user_file(filename: str) -> bool:
    """Whether the file is the user's own. The built-in models count as that."""
    if filename.startswith(f"{PACKAGE}/"):
        return filename.startswith(f"{PACKAGE}/models/")
    return origin_of(filename) is Origin.USER and "/torch/" not in filename and "torchinductor" not in filename


def is_model_file(filename: str) -> bool:
    """Whether the file is the user's own, or defines a Hugging Face model."""
    return is_user_file(filename) or "/transformers/models/" in filename


def definition_line(function: Callable[..., Any]) -> str | None:
    """The `file:line` at which a function starts, if the user or Hugging Face wrote it."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code and (is_user_file(code.co_filename) or "/transformers/" in code.co_filename):
        return f"{code.co_filename}:{code.co_firstlineno}"
    return None


class SourceLines:
    """A `file:line` for each module: its own forward if the user wrote that, or else the user's line that calls it.

    A caller is known once the module has run outside compiled code. Call `remove` after that.
    """

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.lines: dict[str, str] = {}
        self._hooks = {}
        for name, module in modules.items():
            if line := definition_line(type(module).forward):
                self.lines[name] = line
            else:
                self._hooks[name] = module.register_forward_pre_hook(functools.partial(self._note_caller, name))

    def _note_caller(self, name: str, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or name in self.lines:
            return
        for frame, line in traceback.walk_stack(inspect.currentframe()):
            if frame.f_code.co_name == "forward" and is_user_file(frame.f_code.co_filename):
                self.lines[name] = f"{frame.f_code.co_filename}:{line}"
                return

    def remove(self) -> None:
        for hook in self._hooks.values():
            hook.remove()
