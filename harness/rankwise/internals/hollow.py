"""Hollow kernels. They replace the CPU's, below every mode and tracer, and only allocate what would be large.

Pages that nobody touches cost nothing. Small tensors are computed as ever, so meshes, masks and samplers work.
"""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from rankwise.internals import made_up
from rankwise.internals.allocator import make_room_for
from rankwise.internals.imports import after_import
from rankwise.internals.patching import never_compile
from rankwise.records.errors import MadeUpValue, UsageError

# These touch no values.
_KEPT = {"empty", "empty_strided", "resize_", "resize_as_", "set_", "record_stream", "_efficientzerotensor"}
# These have no kernel of the CPU's own, and yet compute or read values without the dispatcher.
_ALSO_REPLACED = {
    *("copy_", "convolution", "_convolution", "convolution_backward", "mkldnn_convolution"),
    *("_grouped_mm", "one_hot", "_trilinear", "_chunk_cat", "split_with_sizes_copy"),
}
# Their meta kernels take a mix of dtypes, which no real one does.
_OF_ONE_DTYPE = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution"}
# Thousands of small weights would fill the memory too. Once so many bytes of floats are computed, only scalars are.
_FLOAT_BUDGET, _TINY = 1 << 27, 8
_libraries: list[torch.library.Library] = []


class _Layout(NamedTuple):
    """One of an operator's results. `given` is its position among the tensors that were passed, if it is one."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    size: int
    given: int | None


class _Plan(NamedTuple):
    """What a call returns, with a `_Layout` for each tensor."""

    result: Any
    is_large: bool
    float_bytes: int


def _mapped(function: Callable[[Any], Any], kind: type, value: Any) -> Any:
    """The value with `function` applied to each `kind` in it, and tuples for lists. pytree takes ten times as long."""
    if isinstance(value, kind):
        return function(value)
    return tuple([_mapped(function, kind, each) for each in value]) if isinstance(value, list | tuple) else value


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    _mapped(found.append, torch.Tensor, value)
    return found


def _signature(value: Any) -> Any:
    """All that the layout of a result can depend on."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        yield


class _Kernel:
    """The CPU's kernel of one operator."""

    floats_computed = 0

    def __init__(self, operator: Any) -> None:
        self._operator = operator
        self._real = torch.library.get_kernel(operator, "CPU")
        self._name = operator.overloadpacket.__name__
        self._parameters = operator._schema.arguments
        self._gives_a_value = torch.Tag.data_dependent_output in operator.tags
        self._plans: dict[Any, _Plan] = {}

    def run(self, keys: Any, *args: Any, **kwargs: Any) -> Any:
        with _unobserved():
            given = tensors_in((args, list(kwargs.values())))
            is_made_up = any(map(made_up.is_made_up, given))
            is_hollow = is_made_up and any(map(made_up.is_hollow, given))
            if self._gives_a_value:
                return self._read(keys, args, kwargs, is_made_up, is_hollow)
            try:
                plan = self._plan(given, args, kwargs)
            except Exception as error:
                return self._without_a_plan(error, keys, args, kwargs, is_made_up, is_hollow)
            is_affordable = plan.float_bytes <= _TINY or _Kernel.floats_computed < _FLOAT_BUDGET
            if is_affordable and not (is_hollow or plan.is_large):
                _Kernel.floats_computed += plan.float_bytes
                # A made-up index may be out of range, and a kernel may read it to check that.
                with contextlib.suppress(*(IndexError, RuntimeError, MadeUpValue) if is_made_up else ()):
                    return self._compute(keys, args, kwargs, is_made_up)
            made_up.mark(self._written(args, kwargs))
            return _mapped(lambda layout: _allocated(layout, given), _Layout, plan.result)

    def _compute(self, keys: Any, args: Sequence[Any], kwargs: dict[str, Any], is_made_up: bool) -> Any:
        first = next(iter(tensors_in(args)), None)

        def as_given(value: Any, parameter: Any) -> Any:
            """A kernel in Python gets a number where its caller passed a tensor that wraps one."""
            if not (isinstance(value, int | float | complex) and isinstance(parameter.type, torch.TensorType)):
                return value
            dtype = torch.tensor(value).dtype if first is None else torch.result_type(first, value)
            return torch.scalar_tensor(value, dtype=dtype)

        result = self._real.call_boxed(keys, *map(as_given, args, self._parameters), **kwargs)
        if is_made_up:
            made_up.mark([*tensors_in(result), *self._written(args, kwargs)])
        return result

    def _read(self, keys: Any, args: Sequence[Any], kwargs: dict[str, Any], is_made_up: bool, is_hollow: bool) -> Any:
        if is_made_up:
            made_up.refuse_to_read("item()" if self._name == "_local_scalar_dense" else f"{self._name}()")
        if not is_hollow:
            return self._compute(keys, args, kwargs, is_made_up)
        return torch.ones((), dtype=args[0].dtype).item() if self._name == "_local_scalar_dense" else True

    def _without_a_plan(
        self,
        error: Exception,
        keys: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        is_made_up: bool,
        is_hollow: bool,
    ) -> Any:
        """The call is wrong, or the size of its result depends on values, or torch has no meta kernel for it."""
        depends_on_values = torch.Tag.dynamic_output_shape in self._operator.tags
        if self._name == "index" and any(each is not None and each.dtype == torch.bool for each in args[1]):
            # Only the masks need values.
            masks = (each.nonzero().unbind(1) if _is_mask(each) else [each] for each in args[1])
            return self._operator(args[0], [index for own in masks for index in own])
        if is_made_up and depends_on_values and self._name != "index":
            made_up.refuse_to_read(f"{self._name}(), whose size depends on values", whoever_asks=is_hollow)
        if not is_hollow:
            return self._compute(keys, args, kwargs, is_made_up)
        if isinstance(error, NotImplementedError):
            raise UsageError(f"{self._operator} cannot be simulated, since torch has no meta kernel for it") from error
        raise error

    def _written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        """BatchNorm writes its statistics, though its schema does not say so."""
        named = {parameter.name: value for parameter, value in zip(self._parameters, args, strict=False)} | kwargs
        written = (each for each in self._parameters if each.is_write or each.name.startswith("running_"))
        return tensors_in([named.get(each.name) for each in written])

    def _plan(self, given: list[torch.Tensor], args: Sequence[Any], kwargs: dict[str, Any]) -> _Plan:
        """The layout of a call's results, from the meta kernel. That is slow, so repeated calls are cached."""
        key = _signature((args, list(kwargs.items())))
        if key not in self._plans:
            if self._name in _OF_ONE_DTYPE and len(dtypes := {str(each.dtype) for each in given}) > 1:
                raise RuntimeError(f"{self._name} needs tensors of one dtype, but got {' and '.join(sorted(dtypes))}")
            twins = [torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta") for each in given]
            unused = iter(twins)
            metas, values = _mapped(lambda _: next(unused), torch.Tensor, (args, list(kwargs.values())))
            named = dict(zip(kwargs, values, strict=True)) | ({"device": "meta"} if "device" in kwargs else {})
            result = self._operator(*metas, **named)
            positions = {id(twin): position for position, twin in enumerate(twins)}
            layouts: list[_Layout] = []

            def layout_of(meta: torch.Tensor) -> _Layout:
                size = meta.untyped_storage().nbytes()
                layouts.append(_Layout(tuple(meta.shape), meta.stride(), meta.dtype, size, positions.get(id(meta))))
                return layouts[-1]

            self._plans[key] = _Plan(
                _mapped(layout_of, torch.Tensor, result),
                any(made_up.is_large(each.size, each.dtype) for each in layouts),
                sum(each.size for each in layouts if made_up.is_floating(each.dtype)),
            )
        return self._plans[key]


def stop_computing_floats() -> None:
    """From now on, treat a small model as a large one is treated."""
    _Kernel.floats_computed = _FLOAT_BUDGET


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _allocated(layout: _Layout, given: list[torch.Tensor]) -> torch.Tensor:
    if layout.given is not None:
        tensor = given[layout.given]
        return tensor if tensor.shape == layout.shape else tensor.resize_(layout.shape)
    tensor = torch.empty_strided(layout.shape, layout.stride, dtype=layout.dtype, device="cpu")
    made_up.make_up([tensor])
    return tensor


def _beyond_the_machines_memory(operator: Any) -> Callable[..., torch.Tensor]:
    """A kernel of `empty` for tensors that are larger than the machine's memory, which Linux would refuse."""
    real = torch.library.get_kernel(operator, "CPU")

    def allocate(keys: Any, shape: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        make_room_for(math.prod(shape) * (kwargs.get("dtype") or torch.get_default_dtype()).itemsize)
        return real.call_boxed(keys, shape, *args, **kwargs)

    never_compile(allocate)
    return allocate


def _replaced_operators() -> Iterator[Any]:
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, short = name.partition("::")
        base, _, overload = short.partition(".")
        has_kernel = base in _ALSO_REPLACED or torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
        if namespace == "aten" and has_kernel and base not in _KEPT:
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            results = [str(each.type) for each in operator._schema.returns]
            # Such as which kernel attention takes.
            tells_of_layouts = results in (["int"], ["bool"]) and torch.Tag.data_dependent_output not in operator.tags
            if not (operator.is_view or tells_of_layouts):
                yield operator


def _skip_inductors_kernels(module: Any) -> None:
    """Inductor schedules and writes its kernels as ever. They are neither built nor run."""

    def bind(self: Any, types: list[str], source: str) -> Callable[..., None]:
        written = [position for position, kind in enumerate(types) if kind.endswith("*") and "const" not in kind]
        return lambda *args: made_up.make_up(args[position] for position in written)

    module.AsyncCompile.cpp_pybinding = bind


def replace_kernels() -> None:
    """Make the kernels hollow, for the rest of the process's life."""
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    kernels = {operator: _Kernel(operator).run for operator in _replaced_operators()}
    for operator in (torch.ops.aten.empty.memory_format, torch.ops.aten.empty_strided.default):
        kernels[operator] = _beyond_the_machines_memory(operator)
    with warnings.catch_warnings(action="ignore"):  # That they take the place of others.
        for operator, kernel in kernels.items():
            library.impl(operator, kernel, "CPU", with_keyset=True, allow_override=True)
    never_compile(_Kernel.run)
    made_up.guard_readers_outside_the_dispatcher()
    after_import("torch._inductor.async_compile", _skip_inductors_kernels)
