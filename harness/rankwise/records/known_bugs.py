"""The torch bugs that are known, from known_bugs.toml. They annotate a verdict, and never decide one."""

import functools
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from rankwise.records.verdict import Verdict


@dataclass(frozen=True)
class KnownBug:
    name: str
    title: str
    # A regular expression for the failure's text.
    signature: str
    versions: str
    workaround: str
    link: str = ""
    # Recipe options without which the same text has another cause. `tp` and `dp` mean more than one such rank.
    needs: Sequence[str] = ()
    # Where it does not occur: a device type, such as `cuda`, or one with a dtype, such as `cuda float32`.
    spares: Sequence[str] = ()

    def affects(self, torch_version: str, device: str = "cpu", dtype: str = "float32") -> bool:
        if {device, f"{device} {dtype}"}.intersection(self.spares):
            return False
        return Version(Version(torch_version).base_version) in SpecifierSet(self.versions)

    def explains(self, verdict: Verdict) -> bool:
        recipe = verdict.recipe
        present = {f"{name}={value}" for name, value in recipe.items()}
        present |= set(re.findall(r"(\w+)=(?!1\b)\d+", recipe.get("mesh") or ""))
        present |= {name for name in ("ac", "dynamic") if recipe.get(name) not in ("none", "off")}
        return set(self.needs) <= present and bool(re.search(self.signature, str(verdict)))


@functools.cache
def known_bugs() -> dict[str, KnownBug]:
    table = tomllib.loads(files(__package__).joinpath("known_bugs.toml").read_text(encoding="utf-8"))
    return {name: KnownBug(name, **row) for name, row in table.items()}


def matching_bugs(verdict: Verdict) -> list[KnownBug]:
    setting = verdict.torch, "cpu" if verdict.ranks_backend == "gloo" else "cuda", verdict.recipe.get("dtype", "")
    return [bug for bug in known_bugs().values() if bug.affects(*setting) and bug.explains(verdict)]


def describe_matches(verdict: Verdict) -> list[str]:
    return [
        f"looks like a known bug (torch {bug.versions}): {bug.title} {bug.link}".rstrip()
        + f"\n  workaround: {bug.workaround}"
        for bug in matching_bugs(verdict)
    ]
