"""List the parts of the compiler that a compile uses, and switch single ones off.

torch's own bisector counts applications in one process. Ranks may apply different numbers, so here parts go by name.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, order=True)
class Part:
    """One of Inductor's decompositions, lowerings, passes or patterns."""

    kind: str
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


_PRELUDES = {
    "decomposition": """\
import torch._inductor.decomposition, torch._inductor.lowering
torch._inductor.decomposition.decompositions.pop(torch.ops.{name}, None)
if torch.ops.{name} not in torch._inductor.lowering.lowerings:
    torch._inductor.lowering.make_fallback(torch.ops.{name}, warn=False, override_decomp=True)""",
    "lowering": """\
import torch._inductor.lowering
torch._inductor.lowering.lowerings[torch.ops.{name}] = torch._inductor.lowering.fallback_handler(torch.ops.{name})""",
    "pass": """\
from torch.fx.passes.graph_transform_observer import GraphTransformObserver as Pass
Pass._check_disable_pass = lambda self, others=Pass._check_disable_pass: self.passname == "{name}" or others(self)""",
    "pattern": """\
from torch._inductor.pattern_matcher import PatternMatcherPass as Patterns
def apply_others(self, graph, apply=Patterns.apply):
    for entries in self.patterns.values():
        names = [getattr(e, "pattern_name", None) or getattr(getattr(e, "handler", 0), "__name__", "") for e in entries]
        entries[:] = [entry for entry, name in zip(entries, names) if not re.fullmatch("{name}(_.*)?", name)]
    return apply(self, graph)
Patterns.apply = apply_others""",
}


def lines_that_switch_off(part: Part) -> str:
    """Code that switches a part off before the first compile. Trials run it, so a workaround is a tested one."""
    imports = "import re, torch" if part.kind == "pattern" else "import torch"
    return f"{imports}\n{_PRELUDES[part.kind].format(name=part.name)}\n"


def _before(owner: Any, method: str, listener: Callable[..., None]) -> None:
    original = getattr(owner, method)

    def listening(*args: Any, **kwargs: Any) -> Any:
        listener(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, method, listening)


def report_parts(report: Callable[[Part], None]) -> None:
    """From now on, report each part when this process's compiler is about to apply it."""
    import re

    import torch
    from torch._inductor import pattern_matcher
    from torch._inductor.compiler_bisector import CompilerBisector
    from torch._inductor.decomposition import decompositions
    from torch._inductor.graph import GraphLowering
    from torch.fx.passes.graph_transform_observer import GraphTransformObserver

    in_table = {repr(operator): str(operator) for operator in decompositions}

    def decomposing(backend: str, subsystem: str, describe: Callable[[], str] | None = None) -> None:
        if subsystem == "decomposition" and describe and (name := in_table.get(describe())):
            report(Part("decomposition", name))

    def lowering(graph: Any, target: Any, *_: Any) -> None:
        if isinstance(target, torch._ops.OpOverload):
            report(Part("lowering", str(target)))

    def matching(entry: Any, *_: Any) -> None:
        name = getattr(entry, "pattern_name", None) or getattr(getattr(entry, "handler", None), "__name__", "")
        # One pattern is registered many times: for training and inference, for half precision, for batch size 1.
        if name := re.sub(r"(_(half|mask_fp32|bs1|training|inference))+$", "", name):
            report(Part("pattern", name))

    _before(CompilerBisector, "disable_subsystem", decomposing)
    _before(GraphLowering, "call_function", lowering)
    _before(GraphTransformObserver, "_check_disable_pass", lambda observer: report(Part("pass", observer.passname)))
    for entry in pattern_matcher.PatternEntry.__subclasses__():
        _before(entry, "apply", matching)
