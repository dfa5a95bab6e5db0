"""What a training program may vary: its features, the kinds of its steps, and which of them go together.

A feature's first value is its plain one. A value may need others of the features above it, and is drawn only then.
The needs are what torch documents as supported, and never the way round a bug.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

# The value of each feature.
Chosen = Mapping[str, str]
Need = Callable[[Chosen], bool]


@dataclass(frozen=True)
class Value:
    name: str
    weight: float = 1
    need: Need = lambda chosen: True


def _is(feature: str, *values: str) -> Need:
    return lambda chosen: chosen[feature] in values


def _not(feature: str, *values: str) -> Need:
    return lambda chosen: chosen[feature] not in values


def _all(*needs: Need) -> Need:
    return lambda chosen: all(need(chosen) for need in needs)


def _any(*needs: Need) -> Need:
    return lambda chosen: any(need(chosen) for need in needs)


def _values(plain: str, weight: float, need: Need, *others: str) -> tuple[Value, ...]:
    return Value(plain, weight), *(Value(name, need=need) for name in others)


# `replicate` is FSDP2's form of DDP, and has its units and options.
has_units = _is("data", "fsdp", "hsdp", "replicate")
_shards = _is("data", "fsdp", "hsdp")
_ddp = _is("data", "ddp")
_no_tp = _is("tp", "none")
_tp_at_the_ends = _is("tp", "all", "sequence", "dtensor")
# A parameter outside the plan needs activations that are plain and whole.
_whole_activations = _is("tp", "none", "blocks", "all")
_blocks_are_units = _all(has_units, _is("units", "blocks", "nested", "rootless", "container"))
_has_root = _not("units", "rootless")
_not_ignored = _not("extra", "ignored")
_one_kind_of_tensor = _any(_ddp, _all(has_units, _not_ignored))
_one_mesh = _all(_one_kind_of_tensor, _is("tp", "none", "sequence", "dtensor"))
_uncompiled = _is("compile", "none")
_not_reentrant = _not("recompute", "reentrant")
_in_memory = _not("storage", "offloaded")
_any_schedule = _not("ddp", "static-graph")

FEATURES: dict[str, tuple[Value, ...]] = {
    "data": (Value("fsdp", 10), Value("hsdp", 3), Value("ddp", 2), Value("replicate", 1.5), Value("none", 2)),
    "tp": (
        Value("none", 10, _not("data", "none")),
        *(Value(name, need=_not("data", "ddp")) for name in ("blocks", "all", "sequence", "dtensor")),
    ),
    "mesh": (
        *_values("sliced", 2, lambda chosen: True, "whole", "flattened", "unflattened"),
        Value("from-group", 0.5, _all(_no_tp, _not("data", "hsdp"))),
        Value("default", 0.5, _all(_no_tp, _not("data", "hsdp"))),
    ),
    "sizes": (Value("even", 2), Value("uneven"), Value("ragged", 0.5)),
    "input": (Value("floats"), Value("with-gradient"), Value("strided"), Value("tokens", 1.5)),
    "container": _values("tensor", 3, lambda chosen: True, "tuple", "dict", "dataclass", "namedtuple", "keywords"),
    "units": (
        Value("blocks", 3),
        *(Value(name, need=has_units) for name in ("root", "grouped", "container")),
        Value("nested", 2, has_units),
        Value("rootless", 0.7, has_units),
    ),
    "ends": _values("in-root", 2, _all(has_units, _has_root), "units", "grouped"),
    "shared": (
        Value("none", 5),
        Value("block", need=_not("units", "grouped")),
        Value("weight", need=_whole_activations),
        Value("embedding", 3, _all(_is("input", "tokens"), _has_root, _not("ends", "grouped"))),
    ),
    "frozen": (
        *_values("none", 5, lambda chosen: True, "weight", "block", "embedding"),
        *(Value(name, 0.7, _whole_activations) for name in ("float32", "integers")),
    ),
    "extra": (
        Value("none", 5),
        Value("unused"),
        Value("unused-output", 1.5, _all(_whole_activations, _not("container", "tensor"))),
        Value("ignored", need=_all(has_units, _whole_activations)),
        *(Value(name, need=_whole_activations) for name in ("one-element", "buffer", "dropout")),
        Value("view", 0.7),
    ),
    "experts": (
        Value("none", 8),
        Value("stacked", need=_whole_activations),
        Value("spread", 6, _is("tp", "blocks", "all")),
        Value("routed", need=_all(_no_tp, _not("data", "none"))),
    ),
    "loss": (
        Value("squares", 2),
        Value("cross-entropy"),
        Value("parallel", 2, _tp_at_the_ends),
        Value("parallel-weighted", 2, _tp_at_the_ends),
    ),
    "reshard": (
        *_values("default", 2, _shards, "always", "never", "alternating", "set-later"),
        Value("to-two-ranks", need=_is("data", "fsdp")),
    ),
    "precision": (
        *_values("full", 5, has_units, "parameters", "reduced-in-full", "reduced-in-low", "inputs-not-cast"),
        Value("blocks", 1.5, _blocks_are_units),
    ),
    "prefetch": (
        Value("implicit", 6),
        Value("explicit", need=_all(_shards, _blocks_are_units, _has_root)),
        Value("unshard-first", need=_shards),
        Value(
            "not-the-embedding",
            4,
            _all(_shards, _is("input", "tokens"), _is("ends", "units"), _not("shared", "embedding")),
        ),
    ),
    "reduction": _values("mean", 8, _all(has_units, _not_ignored), "divide-factor", "forced-sum", "hook"),
    "storage": (
        Value("rows", 8),
        Value("columns", need=_all(_shards, _no_tp, _not("sizes", "uneven"))),
        Value("offloaded", need=has_units),
        Value("meta", need=_all(has_units, _not("shared", "weight", "embedding"), _not_ignored)),
        Value("cast-later", need=_all(has_units, _not("frozen", "float32"))),
    ),
    "entry": (Value("forward", 10), Value("own-method", need=_all(has_units, _has_root))),
    "ddp": (
        *_values("plain", 1, _ddp, "bucket-views", "small-buckets", "comm-hook"),
        Value("static-graph", need=_all(_ddp, _not("experts", "routed"))),
    ),
    "recompute": (
        *_values(
            "none", 6, lambda chosen: True, "wrapper", "around", "inside", "all-blocks", "composable", "selective"
        ),
        Value(
            "reentrant",
            3,
            _all(_is("container", "tensor"), _not("frozen", "embedding"), _not("data", "ddp")),
        ),
    ),
    "compile": (
        Value("none", 30),
        Value("blocks"),
        Value("wrapped", need=_not("recompute", "composable")),
        Value("inside-recompute", 8, _is("recompute", "wrapper")),
        Value("model", need=_is("entry", "forward")),
    ),
    "dynamic": _values("off", 1, _not("compile", "none"), "auto", "on"),
    "optimizer": (
        Value("sgd", 5),
        Value("adamw"),
        *(Value(name, need=_one_kind_of_tensor) for name in ("foreach", "fused")),
    ),
    "update": (Value("plain", 5), Value("zeroed-in-place"), Value("clipped", 1.5, _one_mesh), Value("measured", 0.7)),
}


@dataclass(frozen=True)
class StepKind(Value):
    """`code` runs before an optimizer step. In it, `t` is the `Training`, and `{a}` and `{b}` are sizes of batches."""

    code: str = ""


_ORDINARY = "t.loss({a}).backward()"
_not_ddp = _not("data", "ddp")
# Compiled code has no second derivative, and donates what it has saved to the first backward.
_runs_backward_again = _all(_uncompiled, _not_reentrant, _not("recompute", "selective", "composable"), _not_ddp)
_no_parallel_loss = _not("loss", "parallel", "parallel-weighted")
STEP_KINDS = (
    StepKind("ordinary", 3, code="loss = t.loss({a})\nwith t.gathering_as_configured():\n    loss.backward()"),
    StepKind("accumulated", code=f"t.loss({{b}}).backward()\n{_ORDINARY}"),
    StepKind("not-synchronised", 2, _any_schedule, f"with t.no_sync():\n    t.loss({{b}}).backward()\n{_ORDINARY}"),
    StepKind("kept-whole", 1, _shards, f"with t.no_sync(), t.no_reshard():\n    t.loss({{b}}).backward()\n{_ORDINARY}"),
    StepKind(
        "not-all-reduced", 4, _is("data", "hsdp"), f"with t.no_all_reduce():\n    t.loss({{b}}).backward()\n{_ORDINARY}"
    ),
    StepKind("two-forwards", 2, _any_schedule, "(t.loss({a}) + t.loss({b})).backward()"),
    StepKind(
        "two-backwards", 1, _not_ddp, "first, second = t.loss({a}), t.loss({b})\nfirst.backward()\nsecond.backward()"
    ),
    StepKind(
        "retained", 1, _runs_backward_again, "loss = t.loss({a})\nloss.backward(retain_graph=True)\nloss.backward()"
    ),
    StepKind(
        "input-gradient",
        2,
        _all(_is("input", "with-gradient", "strided"), _not_reentrant, _not_ddp),
        f"t.input_gradient(t.loss({{b}}))\n{_ORDINARY}",
    ),
    StepKind(
        "gradient-penalty",
        10,
        _all(_is("data", "none"), _is("input", "with-gradient", "strided"), _runs_backward_again, _no_parallel_loss),
        "loss = t.loss({a})\n(loss + t.input_gradient(loss, create_graph=True)).backward()",
    ),
    StepKind("evaluation-first", code=f"with t.evaluating(torch.no_grad):\n    t.loss({{b}})\n{_ORDINARY}"),
    StepKind(
        "evaluation-between",
        1,
        _not_ddp,
        "loss = t.loss({a})\nwith t.evaluating(torch.no_grad):\n    t.loss({b})\nloss.backward()",
    ),
    StepKind("forward-dropped", 1, _not_ddp, f"t.loss({{b}})\n{_ORDINARY}"),
    StepKind(
        "forward-raises",
        1,
        _all(_has_root, _any_schedule),
        f"try:\n    t.loss({{b}}, fails=True)\nexcept MemoryError:\n    t.recover()\n    {_ORDINARY}",
    ),
    StepKind(
        "block-skipped",
        1,
        _all(_not("experts", "routed"), _not_ddp),
        "t.loss({a}, blocks=1).backward()",
    ),
    StepKind(
        "loss-in-chunks",
        3,
        _all(
            _any(_is("data", "none"), _is("ends", "units", "grouped")), _not("shared", "embedding"), _no_parallel_loss
        ),
        "t.backward_in_chunks({a})",
    ),
    StepKind(
        "unfrozen", 3, _all(_is("frozen", "weight", "block", "embedding"), _not_ddp), f"t.unfreeze()\n{_ORDINARY}"
    ),
    StepKind("reloaded", code=f"t.reload()\n{_ORDINARY}"),
    StepKind("resumed", 0.5, code=f"t.resume(full=False)\n{_ORDINARY}"),
    StepKind("resumed-from-full", 0.5, code=f"t.resume(full=True)\n{_ORDINARY}"),
)
