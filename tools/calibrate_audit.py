"""Count false alarms in seeded audits of healthy training.

python tools/calibrate_audit.py [RUNS] [FIRST_SEED]
"""

import os
import random
import shlex
import subprocess
import sys
import time
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "tests" / "harness" / "audit" / "scripts" / "layouts.py"
RANKS = {"ddp": 2, "fsdp2": 2, "hsdp": 4, "fsdp1": 2, "tp": 2, "fsdp2+tp": 4, "by-hand": 2}


def draw(seed: int) -> list[str]:
    """The arguments of one audit."""
    choose = random.Random(seed)
    layout = list(RANKS)[seed % len(RANKS)]
    optimizers = ["sgd", "adamw", "rmsprop", "adagrad"]
    optimizers += {"ddp": ["fused", "muon"], "by-hand": ["fused", "muon"], "fsdp2": ["fused"]}.get(layout, [])
    training = [sys.executable, str(SCRIPT), f"--seed={seed}", f"--optimizer={choose.choice(optimizers)}"]
    training += [flag for flag in ("--dropout=0.2", "--bf16", "--clip") if choose.random() < 0.35]
    backend = choose.choices(["", "aot_eager", "inductor"], [5, 3, 2])[0]
    own = [f"--layout={layout}", f"--ranks={RANKS[layout]}", f"--accumulate={choose.choice([1, 2])}"]
    if choose.random() < 0.2:
        # One process has other batch statistics, and recomputing updates them twice. Both are real differences.
        return ["--", *training, *own, "--batch-norm", f"--backend={backend or 'aot_eager'}"]
    if choose.random() < 0.3:
        own.append("--checkpoint")
    return ["--against", shlex.join(training), "--", *training, *own, f"--backend={backend}"]


def main() -> int:
    runs, first = (int(word) for word in [*sys.argv[1:], *("50", "0")[len(sys.argv) - 1 :]])
    alarms = 0
    for seed in range(first, first + runs):
        arguments, started = draw(seed), time.monotonic()
        done = subprocess.run(
            [sys.executable, "-m", "rankwise", "audit", *arguments],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        flags = " ".join(arguments[arguments.index("--") + 3 :])
        print(
            f"{flags}: {'FALSE ALARM' if done.returncode else 'passed'}, {time.monotonic() - started:.0f} s", flush=True
        )
        if done.returncode:
            alarms += 1
            print(done.stdout[-2000:] or done.stderr[-2000:], flush=True)
    print(f"{alarms} false alarms in {runs} audits")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
