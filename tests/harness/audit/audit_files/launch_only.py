"""python launch_only.py COMMAND...: run each shell command as an audit's run, without loading torch to judge it."""

import json
import sys

from rankwise.audit.launch.failure import output_of
from rankwise.audit.launch.launcher import open_launcher
from rankwise.audit.trace.spec import Run, RunSpec
from rankwise.records.errors import UsageError

try:
    with open_launcher(lambda text: print(text, file=sys.stderr)) as launcher:
        outputs = []
        for number, command in enumerate(sys.argv[1:]):
            run = Run(RunSpec(("sh", "-ec", command), steps=1), launcher.records / f"run{number}")
            run.create()
            launcher.run(run, 120, lambda step: None)
            launcher.restore()
            outputs.append([line.strip() for line in output_of(run).splitlines()[1:]])
except UsageError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
print(json.dumps({"files": sorted(launcher.files), "conflicts": launcher.conflicts, "outputs": outputs}))
