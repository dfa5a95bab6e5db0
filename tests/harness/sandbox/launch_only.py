"""python launch_only.py [--allow-network] COMMAND...: run each shell command as an audit's run, and judge nothing."""

import json
import sys

from rankwise.audit.launch.failure import ScriptFailed, output_of
from rankwise.audit.launch.launcher import open_launcher
from rankwise.audit.runs import First, Run
from rankwise.records.errors import UsageError

commands = [word for word in sys.argv[1:] if word != "--allow-network"]
try:
    with open_launcher(lambda text: print(text, file=sys.stderr), "--allow-network" in sys.argv) as launcher:
        outputs = []
        for number, command in enumerate(commands):
            run = Run(First(command=("sh", "-ec", command), steps=1), launcher.records / f"run{number}")
            run.create()
            launcher.run(run, 120, lambda step: None)
            launcher.discard()
            outputs.append([line.strip() for line in output_of(run).splitlines()[1:]])
except (UsageError, ScriptFailed) as error:
    print(error.detail if isinstance(error, ScriptFailed) else error, file=sys.stderr)
    sys.exit(1 if isinstance(error, ScriptFailed) else 2)
print(json.dumps({"files": sorted(launcher.files), "notes": launcher.notes, "outputs": outputs}))
