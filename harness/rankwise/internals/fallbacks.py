"""Find what was given to torch.compile, and ran in eager."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from torch import nn
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.utils import counters, guard_failures

from rankwise.internals.patching import wrap

# Dynamo compiles each frame through this.
COMPILE_FRAME = convert_frame, "_compile"
_ENTRY = "compile_wrapper"


@dataclass
class _Compiled:
    """One module or function that was given to torch.compile."""

    name: str
    has_parameters: bool
    has_run_a_graph: bool = False
    # The first reason that Dynamo gave for not tracing something in it.
    reason: str = ""


class Fallbacks:
    """Finds the compiled functions that ran in eager. It sees their calls; tell it of each graph that runs."""

    def __init__(self) -> None:
        # Graphs that were compiled before cannot be seen to run.
        self.unseen_graphs: int = counters["stats"]["unique_graphs"]
        # Each function that has hit the recompile limit, with the guard that failed last.
        self.limits: dict[str, str] = {}
        self._compiled: dict[object, _Compiled] = {}
        self._code: CodeType | None = None
        wrap(eval_frame, "_callback_from_stance", self._enter)
        wrap(convert_frame, "exceeds_recompile_limit", self._exceeds_limit)
        wrap(*COMPILE_FRAME, self._compile)

    def see_graph_run(self) -> None:
        for compiled in self._running():
            compiled.has_run_a_graph = True

    def found(self) -> dict[str, str]:
        """Each name, with the reason. A function with no tensor in it needs no graph, and gives no reason."""
        eager = [each for each in self._compiled.values() if not each.has_run_a_graph]
        silent = [each for each in eager if each.has_parameters and not self.unseen_graphs]
        reasons = {each.name: "Dynamo traced none of it; it starts no frame in torch's own modules" for each in silent}
        return reasons | {each.name: each.reason for each in eager if each.reason}

    def _enter(self, original: Callable[[Any], Any], callback: Any) -> Any:
        in_effect = original(callback)
        function = next(_compiled_functions(), None) if in_effect not in (None, False) else None
        if function is not None and function not in self._compiled:
            self._compiled[function] = _describe(function)
        return in_effect

    def _compile(self, original: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        self._code = code
        before = _reasons()
        error = ""
        try:
            return original(code, *args, **kwargs)
        except Exception as failure:
            error = str(failure)
            raise
        finally:
            reason = next((each for each, times in _reasons().items() if times > before.get(each, 0)), error)
            for compiled in self._running():
                compiled.reason = compiled.reason or reason.strip().partition("\n")[0]

    def _exceeds_limit(self, original: Callable[..., tuple[bool, str]], *args: Any, **kwargs: Any) -> tuple[bool, str]:
        answer = original(*args, **kwargs)
        if answer[0] and self._code:
            guards = [str(each).strip().partition("\n")[0] for each in guard_failures[self._code]]
            self.limits.setdefault(_where(self._code), guards[-1].partition("  #")[0] if guards else "unknown")
        return answer

    def _running(self) -> list[_Compiled]:
        return [self._compiled[each] for each in _compiled_functions() if each in self._compiled]


def _compiled_functions() -> Iterator[Any]:
    """The compiled functions that are being called, the innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == _ENTRY and frame.f_globals is vars(eval_frame):
            yield frame.f_locals["fn"]
        frame = frame.f_back


def _describe(function: Any) -> _Compiled:
    inner = getattr(function, "__wrapped__", function)
    module = getattr(inner, "__self__", inner)
    if isinstance(module, nn.Module):
        return _Compiled(f"the module {type(module).__name__}", any(True for _ in module.parameters()))
    code = getattr(inner, "__code__", None)
    return _Compiled(_where(code) if code else repr(inner), False)


def _where(code: CodeType) -> str:
    return f"{code.co_name} ({code.co_filename}:{code.co_firstlineno})"


def _reasons() -> dict[str, int]:
    return {**counters["graph_break"], **counters["unimplemented"]}
