"""The torch bugs that are known, from known_bugs.toml. They annotate a verdict, and never decide one."""

import functools
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.resources import files

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from rankwise.records.mesh import MeshShape
from rankwise.records.verdict import SIMULATED, Verdict


@dataclass(frozen=True)
class KnownBug:
    """One entry of known_bugs.toml. The fields are its keys."""

    name: str
    title: str
    # The torch releases that have it, as pip writes them: `>=2.13,<2.16`.
    versions: str
    workaround: str
    # `compiled` if it needs torch.compile.
    stage: str = "parallel"
    # For an exception: regular expressions for its type and text, and for frames that its traceback must hold.
    error: str = ""
    frames: Sequence[str] = ()
    # For a mismatch of gradients only: all are `lost`, or `scrambled` (not just scaled), or `any`. With `or others`,
    # any tensor may be wrong, and the ranks may hang.
    gradients: str = "any"
    # What the check must have seen happen.
    clues: Sequence[str] = ()
    # The URL of a report upstream.
    link: str = ""
    # Recipe options without which the same signs have another cause. `tp` and `dp` mean more than one such rank.
    needs: Sequence[str] = ()
    # Where it does not occur: a device type, such as `cuda`, or one with a dtype, such as `cuda float32`.
    spares: Sequence[str] = ()
    # Of a fault that `rankwise ops` finds: a regular expression for its signature there.
    operator_fault: str = ""
    # Of a bug in which the ranks' collectives differ: the clue with which a simulation's `hang` shows it.
    hang_clue: str = ""
    # Of a silent fault that `check` cannot meet: a regular expression for the suite's failed assertion.
    assertion: str = ""
    # Of a bug that only wastes: a regular expression for the line of the excess, or for the suite's assertion.
    excess: str = ""

    def affects(self, torch_version: str, device: str = "cpu", dtype: str = "float32") -> bool:
        if {device, f"{device} {dtype}"}.intersection(self.spares):
            return False
        return Version(Version(torch_version).base_version) in SpecifierSet(self.versions)

    def occurs_under(self, backend: str | None) -> bool:
        return all(need == f"backend={backend}" for need in self.needs if need.startswith("backend="))

    def is_error(self, text: str, frames: Sequence[str]) -> bool:
        """Whether an exception, given as its type and message and its frames in torch, is this bug's."""
        passed_through = all(any(re.search(wanted, frame) for frame in frames) for wanted in self.frames)
        return bool(self.error and re.search(self.error, text)) and passed_through

    def shows_in(self, verdict: Verdict) -> bool:
        """Whether a verdict has this bug's signs, whatever its recipe."""
        if self.hang_clue and verdict.verdict == "hang":
            return verdict.stage == self.stage and self.hang_clue in verdict.clues
        is_met_elsewhere = (self.operator_fault or self.assertion or self.excess) and not self.clues
        if is_met_elsewhere or verdict.stage != self.stage or not {*self.clues} <= {*verdict.clues}:
            return False
        if self.error:
            return verdict.verdict == "error" and self.is_error(verdict.message, verdict.frames)
        if self.gradients == "or others":
            return verdict.verdict in ("mismatch", "hang")
        # One tensor that is wrong in another way shows a fault of another cause.
        factors = {finding.factor for finding in verdict.findings}
        fits = {"lost": factors == {0}, "scrambled": factors == {None}, "any": True}[self.gradients]
        return verdict.verdict == "mismatch" and all("grad" in finding.kind for finding in verdict.findings) and fits

    def explains(self, verdict: Verdict) -> bool:
        """Whether a verdict has this bug's signs, and a recipe that can meet the bug."""
        recipe = verdict.recipe
        present = {f"{name}={value}" for name, value in recipe.items()} | {f"backend={verdict.backend}"}
        present |= {name for name, size in MeshShape.parse(recipe.get("mesh") or "dp=1").axes if size > 1}
        present |= {name for name in ("ac", "dynamic") if recipe.get(name) not in ("none", "off")}
        if "checkpointed" in verdict.proof.by_case:
            present.add("ac")
        return {*self.needs} <= present and self.shows_in(verdict)


@functools.cache
def known_bugs() -> dict[str, KnownBug]:
    table = tomllib.loads(files(__package__).joinpath("known_bugs.toml").read_text(encoding="utf-8"))
    return {name: KnownBug(name, **row) for name, row in table.items()}


def matching_bugs(verdict: Verdict) -> list[KnownBug]:
    device = "cpu" if verdict.ranks_backend in ("gloo", SIMULATED) else "cuda"
    setting = verdict.torch, device, verdict.recipe.get("dtype", "")
    return [bug for bug in known_bugs().values() if bug.affects(*setting) and bug.explains(verdict)]


def bug_of_operator(signature: str, torch_version: str) -> KnownBug | None:
    """The known bug with the signature of a fault that `ops` found."""
    bugs = (bug for bug in known_bugs().values() if bug.operator_fault and bug.affects(torch_version))
    return next((bug for bug in bugs if re.search(bug.operator_fault, signature)), None)


def bug_of_program(
    signature: str, error: str, frames: Sequence[str], backend: str | None, torch_version: str
) -> KnownBug | None:
    """The known bug behind a random program's fault. One that has no `operator_fault` is known by its exception."""
    bugs = [bug for bug in known_bugs().values() if bug.affects(torch_version) and bug.occurs_under(backend)]
    in_this_stage = [bug for bug in bugs if f"in the {bug.stage} stage" in signature]
    by_error = [bug for bug in in_this_stage if not bug.operator_fault and bug.is_error(error, frames)]
    by_signature = [bug for bug in bugs if bug.operator_fault and re.search(bug.operator_fault, signature)]
    return next(iter(by_error + by_signature), None)


def describe_matches(verdict: Verdict) -> list[str]:
    bugs = matching_bugs(verdict)
    if "compiled" in verdict.proof.by_case:  # The case must change its own code: the recipe's flags do not reach it.
        bugs = [replace(bug, workaround=re.sub(r" \(--compile-scope \w+\)", "", bug.workaround)) for bug in bugs]
    return describe_bugs(bugs)


def describe_bugs(bugs: Sequence[KnownBug]) -> list[str]:
    return [
        f"looks like a known bug (torch {bug.versions}): {bug.title} {bug.link}".rstrip()
        + f"\n  workaround: {bug.workaround}"
        for bug in bugs
    ]
