"""The steps from a failed verdict to its cause."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rankwise.diagnose.explanation import Explanation
from rankwise.diagnose.reproducer import shows_fault, write_script
from rankwise.diagnose.search import find_culprit
from rankwise.diagnose.trials import CheckConfig, Trials, same_failure
from rankwise.diagnose.work import Locate, summarize_case
from rankwise.internals.compiler_parts import Part
from rankwise.parity.layout import DP, EP, REPLICATE, TP, Layout
from rankwise.records.clues import Clue
from rankwise.records.mesh import MeshShape
from rankwise.records.signature import verdict_signature
from rankwise.records.verdict import Verdict
from rankwise.runner.runner import VerdictError

# Each of these backends does all that the one before does, and more.
LADDER = ("eager", "aot_eager", "aot_eager_decomp_partition", "inductor")
# The kinds of part that a backend uses, the most specific first: a pattern is one rule of a pass.
_KINDS_OF_PART = {
    "aot_eager_decomp_partition": ("decomposition",),
    "inductor": ("pattern", "pass", "decomposition", "lowering"),
}
# The feature that each of these options of a recipe belongs to.
_FEATURES = {"ac": "checkpointing", "dynamic": "dynamic shapes", "data_parallel": "data parallelism"}
_PARALLELISMS = {TP: "tensor parallelism", EP: "expert parallelism", "cp": "context parallelism"}


@dataclass(frozen=True)
class _Simplification:
    """One way to make a check smaller."""

    # What it takes away.
    name: str
    apply: Callable[[CheckConfig], CheckConfig]
    # If the fault goes with a feature, the user is told that it needs that. Ranks and calls are no features.
    is_feature: bool = True


class Explainer:
    """Fills in an `Explanation`, one step at a time."""

    def __init__(self, trials: Trials, found: Explanation) -> None:
        self.trials = trials
        self.found = found
        self.verdict = found.verdict
        self._smallest_verdict = found.verdict

    def run(self) -> None:
        if self.verdict.verdict == "hang" and not self.verdict.simulated:
            return  # Each further trial would cost a whole timeout, and the flight recorder has told the story.
        # A case that compiles by itself keeps its own backend, whichever the recipe names.
        can_change_backend = self.verdict.stage == "compiled" and "compiled" not in self.verdict.proof.by_case
        if can_change_backend:
            self._try_backends()
        self._shrink()
        # A part that is switched off, or an observed module, changes the cache's keys, and the fault would seem gone.
        is_the_caches = Clue.SHARED_CACHE in self.verdict.clues
        if can_change_backend and not is_the_caches:
            self._search_compiler_parts()
        if self.verdict.verdict == "mismatch" and not is_the_caches:
            self._locate()
        self._try_similar_recipes()

    def reproduce(self) -> bool:
        """Make a standalone script, and keep it only if running it shows the fault."""
        found, config = self.found, self.found.smallest
        if config.recipe.device:
            found.reproducer_note = "not written: a script with torch alone cannot use --device"
            return False
        if config.recipe.simulate:
            found.reproducer_note = "not written: a script with torch alone cannot simulate. Explain it on real ranks"
            return False
        verdict = self._smallest_verdict
        if Layout.of(config.recipe).ep > 1 or (
            verdict.proof.plain_slices and verdict.findings and verdict.stage == "parallel"
        ):
            found.reproducer_note = "not written: a script with torch alone cannot place experts or plain slices"
            return False
        case = self.trials.run(config.with_recipe(mesh=Layout().shape), summarize_case, "reading the case")
        script = write_script(config, self._smallest_verdict, case)
        self.trials.show("running the reproducer")
        if shows_fault(script, self._smallest_verdict, min(self.trials.seconds_left(), self.trials.runner.timeout)):
            found.reproducer = script
        else:
            found.reproducer_note = "not written: run on its own, the script did not show this fault"
        return found.reproducer is not None

    def _try_backends(self) -> None:
        """Try each backend on the user's own recipe. A smaller recipe may fail with other backends."""
        found = self.found
        has_cheapest = False
        for backend in dict.fromkeys((*LADDER, str(found.original.recipe.backend))):
            config = found.original.with_recipe(backend=backend)
            verdict = self.trials.check(config, f"backend {backend}")
            if verdict is None:
                continue
            is_same = same_failure(self.verdict, verdict)
            found.ladder[backend] = verdict.verdict
            if not (verdict.passed or is_same):
                found.ladder[backend] += f" (another failure: {_in_short(verdict)})"
            if not verdict.passed and not found.first_bad_backend:
                found.first_bad_backend = backend
            if is_same and not has_cheapest:  # The first backend with this failure makes the later trials cheap.
                self._keep_as_smallest(config, verdict)
                has_cheapest = True

    def _keep_as_smallest(self, config: CheckConfig, verdict: Verdict) -> None:
        self.found.smallest = config
        self._smallest_verdict = verdict

    def _shrink(self) -> None:
        found = self.found
        for simplification in self._simplifications():
            smaller = simplification.apply(found.smallest)
            if smaller == found.smallest:
                continue
            verdict = self.trials.check(smaller, f"without {simplification.name}")
            if verdict and same_failure(self.verdict, verdict):
                self._keep_as_smallest(smaller, verdict)
                found.dropped.append(simplification.name)
            elif simplification.is_feature:
                found.needed.append(simplification.name)

    def _simplifications(self) -> Iterator[_Simplification]:
        """A generator, since the later ones depend on how the earlier ones came out."""
        yield _Simplification("optimizer steps", lambda config: config.with_recipe(steps=0))
        yield _Simplification("replication", functools.partial(_with_at_most, 1, REPLICATE))
        yield _Simplification(_FEATURES["data_parallel"], functools.partial(_with_at_most, 1, DP))
        case_axes = Layout.of(self.found.original.recipe).case_axes
        for axis in case_axes:
            yield _Simplification(
                _PARALLELISMS.get(axis, f"the {axis} axis"), functools.partial(_with_at_most, 1, axis)
            )
        for axis in (DP, *case_axes):
            two_ranks = functools.partial(_with_at_most, 2, axis)
            yield _Simplification(f"more than two {axis} ranks", two_ranks, is_feature=False)
        yield _Simplification(_FEATURES["ac"], lambda config: config.with_recipe(ac="none"))
        if self.verdict.stage == "compiled":
            yield _Simplification(_FEATURES["dynamic"], lambda config: config.with_recipe(dynamic="off"))
        yield _Simplification("low precision", lambda config: config.with_recipe(dtype="float32"))

        failing = self._smallest_verdict.call
        if not failing or self.found.smallest.recipe.steps or self._smallest_verdict.proof.calls <= 1:
            return
        chosen = self.found.smallest.source.calls
        up_to_failing = (chosen or tuple(range(1, failing + 1)))[:failing]
        yield _Simplification("the other calls", lambda config: config.with_calls(up_to_failing[-1]), is_feature=False)
        if len(up_to_failing) > 1 and self.found.smallest.source.calls == chosen:
            name = "the other calls after it"
            yield _Simplification(name, lambda config: config.with_calls(*up_to_failing), is_feature=False)

    def _search_compiler_parts(self) -> None:
        found, config = self.found, self.found.smallest

        def passes_without(parts: tuple[Part, ...]) -> bool | None:
            why = f"{parts[0]} off" if len(parts) == 1 else f"{len(parts)} candidates off ({parts[0].kind})"
            verdict = self.trials.check(config, why, parts)
            if same_failure(self.verdict, verdict):
                return False
            return True if verdict and verdict.passed else None

        for kind in _KINDS_OF_PART.get(str(self._smallest_verdict.recipe["backend"]), ()):
            candidates = [part for part in self.trials.parts_used.get(config, ()) if part.kind == kind]
            culprit = find_culprit(candidates, passes_without)
            if not culprit:
                continue
            # The workaround has to hold for the user's own recipe, not only for the smallest one.
            verdict = self.trials.check(found.original, f"your recipe with {culprit} off", (culprit,))
            if verdict and not same_failure(self.verdict, verdict):
                found.culprit = culprit
                found.remaining_failure = None if verdict.passed else verdict.headline
                break
        found.searched_parts = True

    def _locate(self) -> None:
        found, verdict = self.found, self._smallest_verdict
        if found.smallest.recipe.steps:
            found.where = f"modules are not observed across steps; the first wrong tensor is {_in_short(verdict)}"
            return
        if verdict.call is None:
            found.where = f"the weights differ before any module runs; the first is {_in_short(verdict)}"
            return
        try:
            work = Locate(str(verdict.stage), verdict.call - 1, verdict.proof.moved_weights)
            found.location = self.trials.run(found.smallest, work, "observing each module")
            found.where = str(found.location or "observing the modules makes the fault vanish")
        except VerdictError as failure:
            found.where = f"observing the modules fails in another way ({_in_short(failure.verdict)})"
        if not found.location:
            found.where += f"; unobserved, the first wrong tensor is {verdict.findings[0].label}"

    def _try_similar_recipes(self) -> None:
        """Look for recipes that differ from the user's in one option, and pass."""
        found, original = self.found, self.found.original
        changes = [("ac", "none")]
        if self.verdict.stage == "compiled" and not found.culprit:  # A wrong compiler part is wrong in every scope.
            changes.append(("dynamic", "off"))
            changes += [("compile_scope", scope) for scope in ("inner", "model", "block")]
        if sharding := Layout.of(original.recipe).sharding(original.recipe):
            changes.append(("data_parallel", "fsdp1" if sharding == "fsdp2" else "fsdp2"))
        for option, value in changes:
            similar = original.with_recipe(**{option: value})
            # A fault that stays without a feature does not go by changing that feature.
            if similar == original or _FEATURES.get(option) in found.dropped:
                continue
            verdict = self.trials.check(similar, f"your recipe with {option} {value}")
            if verdict and verdict.passed:
                found.passing_commands.append(similar.command)
        if passing := [backend for backend, result in found.ladder.items() if result == "pass"]:
            found.passing_commands.append(original.with_recipe(backend=passing[-1]).command)


def _with_at_most(ranks: int, axis: str, config: CheckConfig) -> CheckConfig:
    sizes = dict(config.recipe.shape.axes)
    if sizes.get(axis, 1) <= ranks:
        return config
    sizes[axis] = ranks
    # A case finds dp and tp in every mesh, and its other axes only where the mesh names them.
    in_use = {name: size for name, size in sizes.items() if size > 1 or name not in (REPLICATE, DP, TP)}
    return config.with_recipe(mesh=MeshShape.of(in_use or {DP: 1}))


def _in_short(verdict: Verdict) -> str:
    return verdict.findings[0].label if verdict.findings else verdict_signature(verdict)[:80]
