"""For the tests of random programs."""

import subprocess
import sys

from rankwise.operators.engine.campaign import Campaign
from rankwise.operators.engine.searches import reduce
from rankwise.operators.programs import Programs


def outcomes_of(pool, options, programs):
    source = Programs(programs, options)
    return source.run(Campaign(pool, source).driver)[0]


def reduced(program, outcome_of):
    """The end of a reduction in which `outcome_of` stands for the ranks."""
    search = reduce(program, outcome_of(program))
    try:
        run = next(search)
        while True:
            run = search.send(outcome_of(run.__self__))
    except StopIteration as end:
        return end.value[0]


def run_script(folder, script, **options):
    (folder / "script.py").write_text(script)
    assert "rankwise" not in script
    command = [sys.executable, folder / "script.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
