"""Guess which parts of torch a test will load, so that the parent loads them once. A wrong guess only costs time."""

import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType

import pytest

from rankwise.system.origins import Origin, origin_of

_COMPILES = {"compile", "_dynamo", "assert_parity", "fully_shard", "parallelize_module", "DTensor", "distribute_tensor"}
_LIGHT_BACKENDS = {"eager", "aot_eager", "aot_eager_decomp_partition"}


def parts_to_warm(item: pytest.Item) -> tuple[str, ...]:
    """The parts for `internals.startup.warm_up`, from the names and strings in the test's code."""
    words: set[str] = set()
    _collect_words(getattr(item, "function", None), words, set())
    if cls := getattr(item, "cls", None):
        for name, method in vars(cls).items():
            if name in words or name == "setUp":
                _collect_words(method, words, set())
    if not words & _COMPILES:
        return ()
    parts = ("compile", "rankwise.parity.api") if "assert_parity" in words else ("compile",)
    if not words & {"compile", "assert_parity"}:
        return parts
    parameters = item.name.partition("[")[2]
    names_light_backend = bool(words & _LIGHT_BACKENDS) or "eager" in parameters
    names_inductor = "inductor" in words or "inductor" in parameters
    if names_inductor or not names_light_backend:
        return (*parts, "inductor")
    return parts


def _collect_words(value: object, words: set[str], seen: set[int]) -> None:
    """Collect the names and strings in a function of the user's, and in the functions that it names."""
    if not isinstance(value, FunctionType) or id(value) in seen:
        return
    seen.add(id(value))
    function = inspect.unwrap(value)
    if not isinstance(function, FunctionType) or origin_of(function.__code__.co_filename) is not Origin.USER:
        return
    own = set(_words(function.__code__))
    words |= own
    for target in (function.__globals__.get(word) for word in own):
        if isinstance(target, ModuleType):
            for word in own:
                _collect_words(vars(target).get(word), words, seen)
        else:
            _collect_words(target, words, seen)


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, CodeType):
            yield from _words(constant)
