"""Runs in a rank: find the first ATen operator in an eager trial that goes wrong on inputs that are right."""

import contextlib
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from rankwise.capture.live import shards_of
from rankwise.internals import distributed
from rankwise.internals.modes import AroundDTensorOperators, draws
from rankwise.internals.trees import map_tensors, tensors
from rankwise.judge.baseline import Baseline
from rankwise.judge.compare import compare, findings_in
from rankwise.judge.shard import Key, Shard
from rankwise.operators.bench import LEAST_SIZE, Bench
from rankwise.operators.placing import shard_gradients
from rankwise.operators.plain import function_of, gradients_of
from rankwise.operators.trials import Trial
from rankwise.records.findings import TensorKind


class _Found(BaseException):
    """Not an Exception, which torch might handle."""


def find_culprit(bench: Bench, trial: Trial) -> str | None:
    found: list[str] = []

    def check(operator: Any, args: Any, kwargs: Any) -> Any:
        whole_args, whole_kwargs = map_tensors(_whole_copy, (args, kwargs))
        expected = dict(tensors(operator(*whole_args, **whole_kwargs)))
        name = str(operator.overloadpacket)
        try:
            result = operator(*args, **kwargs)
        except Exception:
            found.append(name)
            raise _Found from None
        is_random = draws(operator, args, kwargs)
        is_wrong = any(_differs(tensor, expected.get(path), is_random) for path, tensor in tensors(result))
        if "empty" not in name and any(bench.gather(is_wrong)):
            found.append(name)
            raise _Found
        return result

    inputs = bench.inputs(trial, trial.samples[0])
    with contextlib.suppress(_Found, Exception), AroundDTensorOperators(check):
        result = function_of(trial.samples[0].with_randomness())(*inputs)
        shard_gradients([tensor for _, tensor in tensors(result)], trial.gradient_dim)
        gradients_of([distributed.full_tensor(tensor) for _, tensor in tensors(result)], inputs)
    return found[0] if found else None


def _whole_copy(tensor: torch.Tensor) -> torch.Tensor:
    # Inside a custom operator, torch 2.11 cannot gather a tensor that requires a gradient.
    return distributed.full_tensor(tensor.detach()).clone()


def _differs(seen: torch.Tensor, expected: torch.Tensor | None, is_random: bool) -> bool:
    if expected is None or not isinstance(seen, DTensor) or seen.shape != expected.shape:
        return expected is not None and seen.shape != expected.shape
    key = Key(TensorKind.OUTPUT, "")
    (shard,) = shards_of(key, distributed.local_shard(seen))
    if is_random:
        return not isinstance(shard.values, torch.Tensor)  # A shard of the wrong shape is given in words.
    like = shard.counterpart(expected).values
    own = Shard.whole(key, shard.values)
    return bool(
        findings_in(compare([[Baseline({key: like}, {key: like}).stats(own, None)]], None, least_size=LEAST_SIZE))
    )
