"""Name the known bugs of torch that an audit's verdict looks like."""

from dataclasses import replace

from rankwise.audit.causes import Hint
from rankwise.audit.compare.hints import apart_from_common_factor
from rankwise.audit.results import Problem
from rankwise.audit.trace.events import Features
from rankwise.records.clues import Clue
from rankwise.records.known_bugs import describe_bugs, known_bugs, matching_bugs
from rankwise.records.verdict import Verdict


def bugs_behind_mismatch(verdict: Verdict, features: Features, problem: Problem) -> list[str]:
    """The entries are written for the recipes of `check`, so this makes one of what was in effect."""
    has_tp = bool(features.tensor_groups)
    has_dp = bool(features.wrappers - {"TP"})
    clues = set(features.clues)
    if any(hint.cause is Hint.TIE and hint.facts["untied"] == "here" for hint in problem.hints):
        clues |= {Clue.BROKEN_TIE, Clue.UNTIED_BY_SHARDING if "FSDP1" in features.wrappers else Clue.UNTIED_BY_PLAN}
    if any(hint.cause is Hint.CACHE for hint in problem.hints):
        clues.add(Clue.SHARED_CACHE)
    recipe = {
        "mesh": f"dp={1 + has_dp},tp={1 + has_tp}",
        "ac": "full" if features.recomputations else "none",
        "dynamic": "on" if features.dynamic_shapes else "off",
        "data_parallel": min(features.wrappers - {"TP"}, default="none").lower(),
    }
    # Under clipping, one wrong gradient scales all others.
    findings = apart_from_common_factor(problem.findings, problem.patterns) or problem.findings
    as_check = replace(verdict, recipe=recipe, clues=tuple(clues), findings=tuple(findings))
    return describe_bugs(matching_bugs(replace(as_check, ranks_backend=verdict.ranks_backend or "gloo")))


def bugs_behind_error(verdict: Verdict) -> list[str]:
    """A run that failed has no features. An exception and its frames are telling enough."""
    bugs = [bug for bug in known_bugs().values() if bug.frames and verdict.torch and bug.affects(verdict.torch)]
    return describe_bugs([bug for bug in bugs if bug.is_error(verdict.message, verdict.frames)])
