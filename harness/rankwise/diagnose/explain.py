"""The steps from a failed verdict to its cause."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

from rankwise.diagnose.explanation import Explanation
from rankwise.diagnose.reproducer import shows_fault, write_script
from rankwise.diagnose.search import find_culprit
from rankwise.diagnose.trials import Setting, Trials, same_failure
from rankwise.diagnose.work import Locate, outline
from rankwise.internals.compiler_parts import Part
from rankwise.parity.layout import DATA, REPLICATE, TENSOR, Layout
from rankwise.records.mesh import MeshShape
from rankwise.records.signature import verdict_signature
from rankwise.records.verdict import Verdict
from rankwise.runner.runner import VerdictError

LADDER = ("eager", "aot_eager", "aot_eager_decomp_partition", "inductor")
# The most specific kind first: a pattern is one rule of a pass.
_KINDS = {
    "aot_eager_decomp_partition": ("decomposition",),
    "inductor": ("pattern", "pass", "decomposition", "lowering"),
}


class Explainer:
    def __init__(self, trials: Trials, found: Explanation) -> None:
        self.trials, self.found, self.verdict = trials, found, found.verdict
        self.smallest_verdict = found.verdict

    def run(self) -> None:
        if self.verdict.verdict == "hang":
            return  # Each further trial would cost a whole timeout, and the flight recorder has told the story.
        # A case that compiles by itself gets its own backend on every rung.
        has_ladder = self.verdict.stage == "compiled" and "compiled" not in self.verdict.proof.by_case
        if has_ladder:
            self.climb_ladder()
        self.shrink()
        if has_ladder:
            self.search_parts()
        if self.verdict.verdict == "mismatch":
            self.locate()
        self.try_neighbours()

    def climb_ladder(self) -> None:
        """On the user's own recipe: a smaller one may fail on other rungs."""
        found = self.found
        own, lowered = str(found.original.recipe.backend), False
        for backend in dict.fromkeys((*LADDER, own)):
            setting = found.original.having(backend=backend)
            if (verdict := self.trials.check(setting, f"backend {backend}")) is None:
                continue
            differently = not (verdict.passed or same_failure(self.verdict, verdict))
            found.ladder[backend] = (
                f"{verdict.verdict} (another failure: {_gist(verdict)})" if differently else verdict.verdict
            )
            if not verdict.passed and not found.first_bad_backend:
                found.first_bad_backend = backend
            if same_failure(self.verdict, verdict) and not lowered:
                # The lowest rung with this failure makes the later trials cheap.
                found.smallest, self.smallest_verdict, lowered = setting, verdict, True

    def shrink(self) -> None:
        found = self.found
        for name, without in self._ingredients():
            smaller = without(found.smallest)
            if smaller == found.smallest:
                continue
            verdict = self.trials.check(smaller, f"without {name}")
            if verdict and same_failure(self.verdict, verdict):
                found.smallest, self.smallest_verdict = smaller, verdict
                found.dropped.append(name)
            elif "other" not in name and "more than" not in name:
                found.needed.append(name)

    def _ingredients(self) -> Iterator[tuple[str, Callable[[Setting], Setting]]]:
        def calls(*numbers: int) -> Callable[[Setting], Setting]:
            return lambda setting: replace(setting, source=replace(setting.source, calls=numbers))

        yield "optimizer steps", lambda setting: setting.having(steps=0)
        yield "replication", functools.partial(_resized, REPLICATE, 1)
        yield "data parallelism", functools.partial(_resized, DATA, 1)
        yield "tensor parallelism", functools.partial(_resized, TENSOR, 1)
        for axis in (DATA, TENSOR):
            yield f"more than two {axis} ranks", functools.partial(_resized, axis, 2)
        yield "checkpointing", lambda setting: setting.having(ac="none")
        if self.verdict.stage == "compiled":
            yield "dynamic shapes", lambda setting: setting.having(dynamic="off")
        yield "low precision", lambda setting: setting.having(dtype="float32")
        failing, given = self.smallest_verdict.call, self.found.smallest.source.calls
        if failing and not self.found.smallest.recipe.steps and self.smallest_verdict.proof.calls > 1:
            numbers = (given or tuple(range(1, failing + 1)))[:failing]
            yield "the other calls", calls(numbers[-1])
            if len(numbers) > 1 and self.found.smallest.source.calls == given:
                yield "the other calls after it", calls(*numbers)

    def search_parts(self) -> None:
        found, setting = self.found, self.found.smallest
        backend = str(self.smallest_verdict.recipe["backend"])

        def cures(parts: tuple[Part, ...]) -> bool | None:
            why = f"{parts[0]} off" if len(parts) == 1 else f"{len(parts)} candidates off ({parts[0].kind})"
            verdict = self.trials.check(setting, why, parts)
            return False if same_failure(self.verdict, verdict) else (verdict is not None and verdict.passed) or None

        for kind in _KINDS.get(backend, ()):
            culprit = find_culprit([part for part in self.trials.parts.get(setting, ()) if part.kind == kind], cures)
            if culprit:
                # The workaround has to hold for the user's own recipe, not only for the smallest one.
                verdict = self.trials.check(found.original, f"your recipe with {culprit} off", (culprit,))
                if verdict and not same_failure(self.verdict, verdict):
                    found.culprit, found.left_over = culprit, None if verdict.passed else verdict.headline
                    break
        found.searched = True

    def locate(self) -> None:
        found, verdict = self.found, self.smallest_verdict
        if verdict.call is None and not found.smallest.recipe.steps:
            found.where = f"the weights differ before any module runs; the first is {_gist(verdict)}"
            return
        if found.smallest.recipe.steps:
            found.where = f"modules are not observed across steps; the first wrong tensor is {_gist(verdict)}"
            return
        try:
            work = Locate(str(verdict.stage), (verdict.call or 1) - 1, verdict.proof.moved_weights)
            found.location = self.trials.ask(found.smallest, work, "observing each module")
            found.where = str(found.location or "observing the modules makes the fault vanish")
        except VerdictError as failure:
            found.where = f"observing the modules fails in another way ({_gist(failure.verdict)})"
        if not found.location:
            found.where += f"; unobserved, the first wrong tensor is {verdict.findings[0].label}"

    def try_neighbours(self) -> None:
        original = self.found.original
        changes: list[dict[str, str]] = [{"ac": "none"}]
        # A wrong compiler part is wrong in every scope.
        if self.verdict.stage == "compiled" and not self.found.culprit:
            changes += [{"dynamic": "off"}, *({"compile_scope": scope} for scope in ("inner", "model", "block"))]
        if sharding := Layout.of(original.recipe).sharding(original.recipe):
            changes.append({"data_parallel": "fsdp1" if sharding == "fsdp2" else "fsdp2"})
        # A fault that survives without an ingredient is not cured by changing that ingredient.
        spared = {"ac": "checkpointing", "dynamic": "dynamic shapes", "data_parallel": "data parallelism"}
        for change in changes:
            ((name, value),) = change.items()
            neighbour = original.having(**change)
            if neighbour != original and spared.get(name) not in self.found.dropped:
                verdict = self.trials.check(neighbour, f"your recipe with {name} {value}")
                if verdict and verdict.passed:
                    self.found.neighbours.append(neighbour.command)
        passing = [backend for backend, result in self.found.ladder.items() if result == "pass"]
        self.found.neighbours += [original.having(backend=backend).command for backend in passing[-1:]]

    def reproduce(self) -> bool:
        """Make a standalone script, and keep it only if running it shows the fault."""
        found, setting = self.found, self.found.smallest
        if setting.recipe.device:
            found.reproducer_note = "not written: a script with torch alone cannot use --device"
            return False
        case = self.trials.ask(setting.having(mesh=Layout().shape), outline, "reading the case")
        script = write_script(setting, self.smallest_verdict, case)
        self.trials.show("running the reproducer")
        if shows_fault(script, self.smallest_verdict, min(self.trials.seconds_left(), self.trials.runner.timeout)):
            found.reproducer = script
        else:
            found.reproducer_note = "not written: run on its own, the script did not show this fault"
        return found.reproducer is not None


def _resized(axis: str, limit: int, setting: Setting) -> Setting:
    shape = setting.recipe.shape
    if dict(shape.axes).get(axis, 1) <= limit:
        return setting
    sizes = {name: size for name, size in (dict(shape.axes) | {axis: limit}).items() if size > 1}
    return setting.having(mesh=MeshShape.of(sizes or {DATA: 1}))


def _gist(verdict: Verdict) -> str:
    return verdict.findings[0].label if verdict.findings else verdict_signature(verdict)[:80]
