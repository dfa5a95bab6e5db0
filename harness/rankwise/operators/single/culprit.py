"""Find the culprit of an eager trial: the first ATen operator that goes wrong on inputs that are right."""

import contextlib
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from rankwise.capture.live import shards_of
from rankwise.internals import distributed
from rankwise.internals.modes import AroundDTensorOperators, draws
from rankwise.internals.trees import map_tensors, tensors
from rankwise.judge.shard import Key, Misshapen, Shard
from rankwise.judge.yardstick import Yardstick
from rankwise.operators.engine.reference import findings_of
from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.outcome import Outcome
from rankwise.operators.placing import shard_gradients
from rankwise.operators.single.plain import function_of, gradients_of
from rankwise.operators.single.trial import OperatorTrial
from rankwise.records.findings import TensorKind


class _Found(BaseException):
    """Ends the search. It is no Exception, which torch might handle."""


def find_culprit(trial: OperatorTrial, runner: TrialRunner) -> Outcome:
    """A mismatch whose message is the culprit's name, or a pass if there is none."""
    found: list[str] = []

    def any_rank_stops(stops: bool) -> bool:
        runner.lockstep.finish()
        return any(runner.all_gather(stops))

    def check(operator: Any, args: Any, kwargs: Any) -> Any:
        whole_args, whole_kwargs = map_tensors(_whole_copy, (args, kwargs))
        expected = dict(tensors(operator(*whole_args, **whole_kwargs)))
        name = str(operator.overloadpacket)
        try:
            result = operator(*args, **kwargs)
            is_random = draws(operator, args, kwargs)
            differs = [_differs(tensor, expected.get(path), is_random) for path, tensor in tensors(result)]
            is_wrong = "empty" not in name and any(differs)
        except Exception:
            is_wrong = True
        if any_rank_stops(is_wrong):
            found.append(name)
            raise _Found
        return result

    distributed.clear_sharding_cache()
    inputs = trial.inputs(trial.samples[0], runner.mesh)
    with contextlib.suppress(_Found, Exception), AroundDTensorOperators(check):
        result = function_of(trial.samples[0].with_randomness())(*inputs)
        shard_gradients([tensor for _, tensor in tensors(result)], trial.gradient_dim)
        gradients_of([distributed.full_tensor(tensor) for _, tensor in tensors(result)], inputs)
    if not found:
        any_rank_stops(True)  # Another may still be at an operator.
    name = runner.all_gather(found)[0]
    return Outcome("mismatch", message=name[0]) if name else Outcome("pass")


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
    stats = Yardstick(same_part, same_part).stats(Shard.whole(key, shard.values), None)
    return bool(findings_of([[stats]]))
