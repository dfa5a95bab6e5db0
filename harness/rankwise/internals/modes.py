"""Modes that change or watch how an eager model computes."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
HALF_TYPES = (torch.bfloat16, torch.float16)
_DROPOUT = ("dropout_p", "dropout")
_WIDER = dict.fromkeys((torch.float32, *HALF_TYPES), torch.float64) | {torch.complex64: torch.complex128}


def is_narrow(dtype: torch.dtype) -> bool:
    """Whether it is a floating-point type with fewer bits than float32."""
    return dtype.is_floating_point and dtype.itemsize < torch.float32.itemsize


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_WIDER.get(tensor.dtype, tensor.dtype))


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Switch all modes off, for rankwise's own work on tensors in the midst of the model's."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def rounded(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The values that a cast to `dtype` would leave, in the tensor's own dtype, even under `float64_throughout`."""
    with torch._C.DisableTorchFunction():
        return tensor.to(dtype).to(tensor.dtype)


class _Float64(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.Tensor.float, torch.Tensor.half, torch.Tensor.bfloat16):
            func = torch.Tensor.double
        if func is torch.Tensor.view:  # With a dtype it reinterprets bits.
            return func(*args, **(kwargs or {}))
        return func(*map(_wider_dtype, args), **{name: _wider_dtype(value) for name, value in (kwargs or {}).items()})


def _wider_dtype(value: Any) -> Any:
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


@contextlib.contextmanager
def float64_throughout() -> Iterator[None]:
    """Turn every float dtype into float64. `model.double()` is not enough: models cast inside, and make new tensors."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        with _Float64():
            yield
    finally:
        torch.set_default_dtype(before)


def _dropout_position(func: Any) -> int | None:
    return next((i for i, argument in enumerate(func._schema.arguments) if argument.name in _DROPOUT), None)


def draws(func: Any, args: Any, kwargs: Any) -> bool:
    """Whether an operator draws random numbers, given these arguments."""
    if (position := _dropout_position(func)) is not None:
        return bool(args[position] if position < len(args) else kwargs.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in func.tags


def _is_dtensors_draw(func: Any) -> bool:
    """Whether it is the higher-order operator in which DTensor, on a GPU, wraps each random one."""
    return getattr(func, "__name__", "") == "run_dtensor_rng_op"


def _is_low_precision(func: Any, result: Any) -> bool:
    """Whether an operator computed in half precision, or in TF32, which has its mantissa and is cuDNN's default."""
    first = result[0] if isinstance(result, tuple) and result else result
    if not isinstance(first, torch.Tensor):
        return False
    if not (first.is_cuda and first.dtype == torch.float32):
        return first.dtype in HALF_TYPES
    cudnn: Any = torch.backends.cudnn
    settings: dict[Any, Any] = dict.fromkeys((aten.mm, aten.addmm, aten.bmm), torch.backends.cuda.matmul)
    settings |= {aten.convolution: cudnn.conv, aten._cudnn_rnn: cudnn.rnn}
    setting = settings.get(getattr(func, "overloadpacket", None))
    return setting is not None and setting.fp32_precision == "tf32"


class Probe(TorchDispatchMode):
    """A mode that records whether a model communicates, draws random numbers, or computes in half precision."""

    supports_higher_order_operators = True
    communicates = draws = half_precision = False

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        # The ids of the parameters that operators were given.
        self.used: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(func, torch._ops.OpOverload):
            self.communicates |= "c10d" in func.namespace
            self.draws |= draws(func, args, kwargs or {})
        self.used.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.nn.Parameter))
        self.draws |= _is_dtensors_draw(func)
        self.half_precision |= _is_low_precision(func, result)
        return result


class AroundDTensorOperators(TorchDispatchMode):
    """Calls `around(operator, args, kwargs)` in place of each operator that gets a DTensor."""

    def __init__(self, around: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.around = around

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return self.around(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))


class BeforeEachDraw(TorchDispatchMode):
    """Calls `prepare()` before each random operator, which then draws from the default generator."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.prepare = prepare

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if draws(func, args, kwargs):
            self.prepare()
            if "generator" in kwargs:
                kwargs["generator"] = None
        return func(*args, **kwargs)


class BeforeEachFunction(TorchFunctionMode):
    """Calls `prepare()` before each function of torch. Unlike a dispatch mode, it runs where autocast still shows."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        super().__init__()
        self.prepare = prepare

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.prepare()
        return func(*args, **(kwargs or {}))


class NoRandomness(TorchDispatchMode):
    """A mode in which every draw gives one fixed value, so that it does not depend on how a tensor is sharded."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, DTensor) for kind in types):
            return NotImplemented  # DTensor runs the operator on its local tensors, which then come here.
        kwargs = kwargs or {}
        if _is_dtensors_draw(func):
            _start, _end, operator, *rest = args
            return self.__torch_dispatch__(operator, (), tuple(rest), kwargs)
        if not isinstance(func, torch._ops.OpOverload) or not draws(func, args, kwargs):
            return func(*args, **kwargs)
        if (position := _dropout_position(func)) is not None:
            if position < len(args):
                return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
            return func(*args, **kwargs | {"dropout_p": 0.0})
        result = func(*args, **kwargs)
        operator = func.overloadpacket
        if operator is aten.native_dropout:
            return args[0] / (1 - args[1]) if args[1] < 1 and args[2] else result[0], result[1].fill_(True)
        if operator in (aten.bernoulli, aten.bernoulli_):
            return result.fill_(1)
        if operator in (aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.exponential_):
            return result.fill_(0.75)
        if operator in (aten.uniform_, aten.normal_):
            # The bounds, or the mean and the deviation.
            first = args[1] if len(args) > 1 else 0.0
            second = args[2] if len(args) > 2 else 1.0
            return result.fill_(first + 0.75 * (second - first if operator is aten.uniform_ else second))
        return result


def source_of_no_randomness() -> str:
    """The source of `NoRandomness` and all that it needs, for a script that has imported torch and DTensor."""
    header = "from typing import Any\nfrom torch.utils._python_dispatch import TorchDispatchMode\n"
    constants = f"aten = torch.ops.aten\n_DROPOUT = {_DROPOUT!r}\n"
    parts: list[Any] = [_dropout_position, draws, _is_dtensors_draw, NoRandomness]
    return "\n".join([header + constants, *map(inspect.getsource, parts)])
