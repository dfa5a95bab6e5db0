"""Write a script that needs only torch, and fails for as long as a program's fault is there."""

import inspect
import re
from collections.abc import Callable

from rankwise.internals import lockstep
from rankwise.judge.rule import FULL, NOISE_MULTIPLE
from rankwise.operators.options import Options
from rankwise.operators.outcome import COLLECTIVES_DIFFER, Outcome
from rankwise.operators.placing import place
from rankwise.operators.programs import runtime
from rankwise.operators.programs.program import Program
from rankwise.operators.programs.runner import NOISE
from rankwise.operators.script import source_of_start
from rankwise.ranks.protocol import BACKEND_CONFIGS, Backend
from rankwise.records.files import template


def script_for(program: Program, outcome: Outcome, options: Options, ranks_backend: Backend, title: str) -> str:
    helpers: list[Callable[..., object]] = [place, runtime.values, runtime.run_call]
    if program.modules:
        helpers.append(runtime.build_module)
    return template(__package__, "script.py.jinja").render(
        title=title.replace("\\", "/").replace('"', "'"),
        imports=runtime.IMPORTS,
        helpers=[re.sub(r"  # type: .*", "", inspect.getsource(helper)) for helper in helpers],
        # Without it, collectives that differ may pass by chance.
        lockstep=inspect.getsource(lockstep).split('"""', 2)[2] if outcome.symptom == COLLECTIVES_DIFFER else "",
        program=program,
        axes=tuple(name for name, _ in options.mesh.axes),
        backend=options.backend if outcome.stage == "compiled" else None,
        options=options,
        device="cpu" if ranks_backend == "gloo" else "cuda",
        backend_config=BACKEND_CONFIGS[ranks_backend],
        tolerance=FULL.floor,
        noise=NOISE_MULTIPLE * NOISE,
        shares_cache=outcome.in_second_launch,
        start_ranks=source_of_start(options, launches_twice=outcome.in_second_launch),
    )
