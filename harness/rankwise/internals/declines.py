"""Tell an exception with which torch declines a call from any other, by its type and by where it was raised."""

import contextlib
import dis
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from torch._dynamo.exc import InternalTorchDynamoError, TorchDynamoException, TorchRuntimeError, Unsupported, UserError
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
from torch.distributed.tensor import DTensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from rankwise.internals.modes import AroundDTensorOperators
from rankwise.internals.trees import tensors
from rankwise.system.origins import Origin, origin_of

_DTENSOR = "distributed/tensor/"
# These say so by their type, wherever torch raises them.
_DECLINING_TYPES = (
    NotImplementedError,
    Unsupported,
    UserError,
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
    UnsupportedOperatorException,
)
# Elsewhere DTensor declines with a general type: in these files and functions, where `*` is any function.
_DECLINING_PLACES: dict[tuple[str, str], tuple[type[Exception], ...]] = {
    ("_dispatch.py", "*"): (RuntimeError,),
    ("_dtensor_spec.py", "dim_map"): (ValueError,),
    ("_ops/_math_ops.py", "nll_loss_forward_strategy"): (ValueError,),
    ("_ops/_random_ops.py", "*"): (RuntimeError,),
    ("_ops/_tensor_ops.py", "*"): (RuntimeError,),
    ("_ops/_view_ops.py", "*"): (RuntimeError,),
    ("_redistribute.py", "redistribute_local_tensor"): (RuntimeError, AssertionError),
    ("_utils.py", "assert_no_mixed_partial_types"): (ValueError,),
    ("placement_types.py", "_partition_value"): (ValueError,),
}
# This one declines an operator that works in place. For any other, its RuntimeError is about a faulty rule.
_DECLINING_IN_PLACE = "_ops/utils.py", "expand_to_full_mesh_op_strategy"


def is_declined(error: BaseException) -> bool:
    """Whether torch has declined a call. Nothing that the user's code or sharding rule raises counts as that."""
    chain = list(_chain(error))
    if isinstance(error, InternalTorchDynamoError) or any(map(_is_users, chain)):
        return False
    if any(isinstance(link, TorchRuntimeError) for link in chain):
        # Dynamo words any failure of an operator by way of an Unsupported.
        chain = [link for link in chain if not isinstance(link, Unsupported)]
    return any(map(_declines, chain))


@contextlib.contextmanager
def declining_plain_operands() -> Iterator[list[str]]:
    """Decline an operator that gets plain tensors beside DTensors, and yield a list of those.

    DTensor does so too, but from native code, with a RuntimeError that nothing tells from a kernel's.
    """
    declined: list[str] = []

    def guard(operator: Any, args: Any, kwargs: Any) -> Any:
        if any(not isinstance(each, DTensor) and each.numel() != 1 for _, each in tensors((args, kwargs))):
            declined.append(str(operator))
            raise NotImplementedError(f"{operator} got a plain tensor beside a DTensor")
        return operator(*args, **kwargs)

    with AroundDTensorOperators(guard):
        yield declined


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error and those that it wraps. Dynamo wraps with `from None`, which leaves only the context."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or (link.__context__ if isinstance(link, TorchDynamoException) else None)


def _entries(error: BaseException) -> list[TracebackType]:
    """The entries of an error's traceback, outermost first."""
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def _file(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


def _in_torch(entry: TracebackType) -> str | None:
    """The file's path inside torch. Bytecode that an overlay links to may name the installed torch's folder."""
    module = entry.tb_frame.f_globals.get("__name__", "")
    return _file(entry).rpartition("/torch/")[2] if module.partition(".")[0] == "torch" else None


def _is_user_frame(entry: TracebackType) -> bool:
    """Whether a frame may be the user's. Their code may be installed, so any package but torch and rankwise counts."""
    return origin_of(_file(entry)) in (Origin.USER, Origin.INSTALLED) and not _in_torch(entry)


def _is_raise_statement(entry: TracebackType) -> bool:
    """Whether a frame is at a `raise`. If not, the exception came out of a kernel or of the interpreter."""
    return dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"


def _is_users(error: BaseException) -> bool:
    """Whether the user's code raised the error, or it came out of the user's sharding rule."""
    entries = _entries(error)
    is_in_propagation = False
    for entry in entries:
        is_in_propagation |= _in_torch(entry) == f"{_DTENSOR}_sharding_prop.py"
        if is_in_propagation and _is_user_frame(entry):
            return True
    return bool(entries) and _is_user_frame(entries[-1]) and _is_raise_statement(entries[-1])


def _declines(error: BaseException) -> bool:
    if isinstance(error, _DECLINING_TYPES):
        return True
    entries = _entries(error)
    # One that has a cause only passes on what happened further in.
    if not entries or error.__cause__ or not _is_raise_statement(entries[-1]):
        return False
    path = _in_torch(entries[-1]) or ""
    if not path.startswith(_DTENSOR):
        return False
    file = path.removeprefix(_DTENSOR)
    frame = entries[-1].tb_frame
    if (file, frame.f_code.co_name) == _DECLINING_IN_PLACE:
        return type(error) is RuntimeError and bool(frame.f_locals["op_schema"].op._schema.is_mutable)
    return any(type(error) in _DECLINING_PLACES.get((file, name), ()) for name in (frame.f_code.co_name, "*"))
