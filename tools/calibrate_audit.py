"""Count false alarms in seeded audits of healthy training.

python tools/calibrate_audit.py [RUNS] [FIRST_SEED]

Seeds 0 to 49 vary the layout, 50 to 73 the data path, and 74 to 81 the save and the resume. Then it begins again.
"""

import os
import random
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
SCRIPTS = TESTS / "harness" / "audit" / "scripts"
ON_TWO_RANKS = [sys.executable, str(TESTS / "support" / "fork_ranks.py"), "2"]
RANKS = {"ddp": 2, "fsdp2": 2, "hsdp": 4, "fsdp1": 2, "tp": 2, "fsdp2+tp": 4, "by-hand": 2}
LAYOUT_AUDITS = 50
DATA_PATHS = """
shuffled workers persistent-workers augmented augmented-by-numpy unseeded dictionaries duplicates sampler-pads drop-last
padded accumulated with-replacement weighted repeated-augmentation own-shards sliced-global-batch iterable
iterable-with-workers batched-by-the-data-set no-loader diffusion diffusion-with-one-seed peek
""".split()  # noqa: SIM905
SAVE_FORMATS = ["torch", "safetensors", "dcp", "async"] * 2
ALL_AUDITS = LAYOUT_AUDITS + len(DATA_PATHS) + len(SAVE_FORMATS)


def draw(seed: int) -> list[str]:
    """The arguments of one audit."""
    choose = random.Random(seed)
    number = seed % ALL_AUDITS - LAYOUT_AUDITS
    if number < 0:
        return draw_layout(seed, choose)
    if number < len(DATA_PATHS):
        script = [str(SCRIPTS / "data_paths.py"), DATA_PATHS[number]]
    else:
        form = SAVE_FORMATS[number - len(DATA_PATHS)]
        features = ["dropout", "each-epoch", "odd-validation", *(["fsdp"] if form in ("dcp", "async") else [])]
        script = [str(SCRIPTS / "saves.py"), form, *(word for word in features if choose.random() < 0.5)]
    return ["--against", shlex.join([sys.executable, *script]), "--", *ON_TWO_RANKS, *script]


def draw_layout(seed: int, choose: random.Random) -> list[str]:
    layout = list(RANKS)[seed % len(RANKS)]
    optimizers = ["sgd", "adamw", "rmsprop", "adagrad"]
    optimizers += {"ddp": ["fused", "muon"], "by-hand": ["fused", "muon"], "fsdp2": ["fused"]}.get(layout, [])
    training = [
        sys.executable,
        str(SCRIPTS / "layouts.py"),
        f"--seed={seed}",
        f"--optimizer={choose.choice(optimizers)}",
    ]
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
    runs = int(sys.argv[1]) if sys.argv[1:] else ALL_AUDITS
    first = int(sys.argv[2]) if sys.argv[2:] else 0
    alarms = 0
    for seed in range(first, first + runs):
        arguments = draw(seed)
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                [sys.executable, "-m", "rankwise", "audit", *arguments],
                cwd=folder,
                env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "SEED": str(seed)},
                capture_output=True,
                text=True,
            )
        words = " ".join(word for word in arguments[arguments.index("--") + 1 :] if "/" not in word)
        result = "FALSE ALARM" if done.returncode else "passed"
        launches = done.stderr.count(": starting")
        print(f"{seed}. {words}: {result}, {launches} runs, {time.monotonic() - started:.0f} s", flush=True)
        if done.returncode:
            alarms += 1
            print(done.stdout[-2000:] or done.stderr[-2000:], flush=True)
    print(f"{alarms} false alarms in {runs} audits")
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
