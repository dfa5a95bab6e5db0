"""Find the culprit of an eager trial: the first ATen operator that goes wrong on inputs that are right."""

import contextlib
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from rankwise.capture.live import shards_of
from rankwise.internals import distributed
from rankwise.internals.modes import AroundDTensorOperators, draws
from rankwise.internals.trees import map_tensors, tensors
from rankwise.judge.baseline import Baseline
from rankwise.judge.shard import Key, Misshapen, Shard
from rankwise.operators.comparing import findings_of
from rankwise.operators.placing import shard_gradients
from rankwise.operators.plain import function_of, gradients_of
from rankwise.operators.trial_runner import TrialRunner
from rankwise.operators.trials import Trial
from rankwise.records.findings import TensorKind


class _Found(BaseException):
    """Ends the search. It is no Exception, which torch might handle."""


def find_culprit(runner: TrialRunner, trial: Trial) -> str | None:
    """The culprit's name, if there is one. A collective."""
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
        if "empty" not in name and any(runner.all_gather(is_wrong)):
            found.append(name)
            raise _Found
        return result

    inputs = runner.inputs(trial, trial.samples[0])
    with contextlib.suppress(_Found, Exception), AroundDTensorOperators(check):
        result = function_of(trial.samples[0].with_randomness())(*inputs)
        shard_gradients([tensor for _, tensor in tensors(result)], trial.gradient_dim)
        gradients_of([distributed.full_tensor(tensor) for _, tensor in tensors(result)], inputs)
    return found[0] if found else None


def _whole_copy(tensor: torch.Tensor) -> torch.Tensor:
    # Inside a custom operator, torch 2.11 cannot gather a tensor that requires a gradient.
    return distributed.full_tensor(tensor.detach()).clone()


def _differs(actual: torch.Tensor, expected: torch.Tensor | None, is_random: bool) -> bool:
    """Whether this rank's shard of one result is wrong. Of a random one, only the shape counts."""
    if expected is None:
        return False
    if not isinstance(actual, DTensor) or actual.shape != expected.shape:
        return actual.shape != expected.shape
    key = Key(TensorKind.OUTPUT, "")
    (shard,) = shards_of(key, distributed.local_shard(actual))
    if is_random:
        return isinstance(shard.values, Misshapen)
    same_part = {key: shard.counterpart(expected).values}
    stats = Baseline(same_part, same_part).stats(Shard.whole(key, shard.values), None)
    return bool(findings_of([[stats]]))
