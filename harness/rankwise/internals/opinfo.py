"""torch's OpInfo table. Importing it takes seconds, and changes global settings, so only ranks do."""

import contextlib
import itertools
import operator
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

MODULE = "torch.testing._internal.common_methods_invocations"
_DTYPES = (torch.float64, torch.float32, torch.int64, torch.complex128)
_MAX_SAMPLES = 400
# These show a tensor's memory, or what a Partial holds on one rank (pytorch/pytorch#166638 calls that intended).
_UNDEFINED_VALUES = ("as_strided", "as_strided_copy", "as_strided_scatter", "resize_", "resize_as_", "item")
# These trust their caller to give sorted values, valid pivots and modes, or fitting sizes. Else they read any memory.
_UNCHECKED_ARGUMENTS = r"(^|\.)_[a-z]|native_|_backward|unpool|lu_|ldl_|bucketize|searchsorted|histogram|grid_sampler"


@dataclass(frozen=True)
class OperatorEntry:
    """One row of the table. An operator's variants are rows of the same `name`."""

    info: Any

    @property
    def name(self) -> str:
        return str(self.info.name)

    @property
    def full_name(self) -> str:
        return str(self.info.full_name)

    @property
    def has_defined_values(self) -> bool:
        # torch 2.11 lacks the flag, which on the CPU marks `empty` and its kin.
        uninitialised = getattr(self.info, "has_nondeterministic_output", "empty" in self.name)
        return not (uninitialised or self.name in _UNDEFINED_VALUES)

    @property
    def checks_its_arguments(self) -> bool:
        return not re.search(_UNCHECKED_ARGUMENTS, self.name)

    def calls(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """The sample calls, on the CPU and in the widest dtype that the operator takes."""
        for dtype in [dtype for dtype in _DTYPES if dtype in self.info.supported_dtypes("cpu")][:1]:
            differentiable = self.info.supports_autograd and dtype in self.info.supported_backward_dtypes("cpu")
            # `sample_inputs` would read the source of every frame on the stack first.
            samples = self.info.sample_inputs_func(self.info, "cpu", dtype, differentiable)
            for sample in itertools.islice(samples, _MAX_SAMPLES):
                yield (sample.input, *sample.args), dict(sample.kwargs)

    def public_names(self) -> Iterator[str]:
        """What a user may call in place of the table's own function, which is often a wrapper."""
        for path in (self.name.removeprefix("torch."), f"Tensor.{self.name}"):
            with contextlib.suppress(AttributeError):
                if callable(operator.attrgetter(path)(torch)):
                    yield f"torch.{path}"

    @property
    def prelude(self) -> tuple[str, ...]:
        """Lines that define `function` as the table's own."""
        return (
            f"from {MODULE} import op_db",
            f'function = next(op.op for op in op_db if op.full_name == "{self.full_name}")',
        )


def entries() -> list[OperatorEntry]:
    from torch.testing._internal.common_methods_invocations import op_db

    return [OperatorEntry(info) for info in op_db]
