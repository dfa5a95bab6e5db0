"""python launch_only.py COMMAND...: run each shell command as an audit's run, without loading torch to judge it."""

import json
import os
import sys

from rankwise.audit.launch.launcher import open_launcher
from rankwise.audit.launch.watch import output_of
from rankwise.audit.settings import Settings
from rankwise.records.errors import UsageError

try:
    with open_launcher(lambda text: print(text, file=sys.stderr)) as launcher:
        outputs = []
        for number, command in enumerate(sys.argv[1:]):
            folder = launcher.records / f"run{number}"
            launcher.run(["sh", "-ec", command], Settings(str(folder), 1, os.getpid()), 120, lambda step: None)
            outputs.append([line.strip() for line in output_of(folder).splitlines()[1:]])
except UsageError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
print(json.dumps({"files": sorted(launcher.files), "conflicts": launcher.conflicts, "outputs": outputs}))
