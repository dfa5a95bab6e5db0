"""Run the reference, the command of `--against`, so that it can be held against the audited one."""

import contextlib
import os
from dataclasses import dataclass, replace

from rankwise.audit.causes import Lack
from rankwise.audit.compare.alignment import find_alignment
from rankwise.audit.compare.ownership import divergence
from rankwise.audit.data import rows
from rankwise.audit.data.replay import parts_of
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.audit.results import CannotCheck, lacks
from rankwise.audit.runner import Runner, is_in_effect
from rankwise.audit.runs import AsReference, Compared, Feature
from rankwise.audit.trace.aligned import reference_name
from rankwise.audit.trace.trace import Trace

_LAUNCHERS = {"torchrun", "accelerate", "deepspeed", "mpirun", "mpiexec", "fabric"}
_LAUNCHER_MODULES = {"torch.distributed.run", "torch.distributed.launch"}


@dataclass(frozen=True)
class Against:
    """Two runs that may differ only by how they are distributed."""

    subject: Trace
    reference: Trace


def against(runner: Runner) -> Against:
    if not runner.options.against:
        raise CannotCheck(lacks(Lack.NO_REFERENCE))
    subject = runner.without(Feature.COMPILE, Feature.RECOMPUTE, Feature.COMPRESSION)
    # Randomness is switched off around the forward, which neither compiled code nor recomputation would follow.
    is_plain = not subject.features.graphs and not is_in_effect(Feature.RECOMPUTE, subject)
    if subject.features.drew and is_plain:
        subject = runner.switched_off(subject, Feature.RANDOMNESS)
    runner.keep_only(subject)
    reference = _first_attempt(runner, subject)

    alignment = find_alignment(runner.first, reference, runner.ignored)
    found = runner.once(divergence)
    if not found.weights and any(rate for step in subject.steps for rate in subject.rates(step).values()):
        alignment = replace(alignment, unreduced=frozenset(reference_name(name, alignment) for name in found.gradients))
    assert reference.spec.as_reference
    fitted = replace(reference.spec.as_reference, alignment=alignment)
    common_steps = range(1, min(subject.last_step, reference.last_step) + 1)
    has_other_rows = any(rows.differing_argument(subject, reference, step) for step in common_steps)
    # Noise may differ where the rows do not.
    has_other_draws = subject.joined(1).activity.drawn != reference.joined(1).activity.drawn
    if len(reference.ranks) > 1 and (has_other_rows or has_other_draws):
        fitted = replace(fitted, parts=parts_of(reference))
    if fitted != reference.spec.as_reference:
        runner.keep_only(subject)
        reference = runner.rerun(
            reference, Compared, "against, aligned", as_reference=fitted, steps=reference.spec.steps
        )
    return Against(subject, reference)


def _first_attempt(runner: Runner, subject: Trace) -> Trace:
    assert runner.options.against
    command = runner.options.against
    # What the command needs switched on, such as recomputation to fit into memory, the reference may need too.
    features = subject.features
    needed = {Feature.COMPILE} if features.graphs else set()
    needed |= {Feature.RECOMPUTE} if is_in_effect(Feature.RECOMPUTE, subject) else set()
    disable = subject.spec.disable | {Feature.COMPILE, Feature.RECOMPUTE, Feature.COMPRESSION} - needed
    # If the command has ended with its only epoch, a few steps more show whether the reference's goes on.
    first = runner.first
    has_one_epoch = first.ended_by_itself and not rows.epoch_starts(first) and rows.has_exhausted_a_loader(first)
    steps = first.last_step + has_one_epoch * (rows.epoch_slack(subject) + 1)

    def attempt(one_gpu: bool) -> Trace:
        own = {"command": command, "disable": disable, "steps": steps, "as_reference": AsReference(one_gpu=one_gpu)}
        return runner.rerun(subject, Compared, "against", **own)

    # A lone process that sees several GPUs may use them all, as Trainer does, and so multiply its batch.
    has_launcher = any(os.path.basename(word) in _LAUNCHERS or word in _LAUNCHER_MODULES for word in command)
    if features.gpus > 1 and not has_launcher:
        with contextlib.suppress(ScriptFailed):
            return attempt(one_gpu=True)
    return attempt(one_gpu=False)
