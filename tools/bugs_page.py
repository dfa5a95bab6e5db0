"""Write docs/torch-bugs.md from the known bugs and the recorded operator faults.

python tools/bugs_page.py > docs/torch-bugs.md
"""

import tomllib
from collections import defaultdict
from pathlib import Path

from rankwise.records.known_bugs import KnownBug, bug_of_operator, known_bugs

RECORDS = tomllib.loads((Path(__file__).parents[1] / "tests/distributed/operator_faults.toml").read_text())
INTRODUCTION = """\
# The torch bugs that rankwise has found

{count} bugs, {silent} of them silent: a wrong result, and no error. `tools/bugs_page.py` generates this page.
Each name leads to a script that needs only torch, and fails for as long as the bug is there. All ran on the CPU.
A bug that says "On GPUs" was met by the suite on a GPU, where its script has not yet run.
What `ops` found was tried on torch 2.11.0, 2.13.0 and 2.16.0, and not on the releases between them.
"Upstream" is a report that a search of PyTorch's issues found.
"""
OTHERS = """
## Other errors of operators

[`rankwise ops`](ops.md) meets these. They are not in the count above, since several may have one cause.
`rankwise ops NAME --scripts DIR` writes the script for each.
For those marked *compiled*, add `--backend aot_eager --dynamic on`.

| what happens | operators | seen on |
|---|---|---|"""


def row(bug: KnownBug) -> str:
    script = f"../tests/distributed/reproducers/{bug.name.replace('-', '_')}.py"
    link = f"[#{bug.link.rpartition('/')[2]}]({bug.link})" if bug.link else ""
    return f"| [{bug.name}]({script}) | `{bug.versions}` | {bug.title} | {bug.workaround} | {link} |"


def other_errors() -> list[str]:
    operators: dict[str, set[str]] = defaultdict(set)
    versions: dict[str, dict[str, None]] = defaultdict(dict)
    for version, record in RECORDS.items():
        for name, signatures in (*record["faults"].items(), *record.get("compiled", {}).items()):
            for signature in (each for each in signatures if not bug_of_operator(each, version)):
                words = signature.partition(" stage: ")[2].replace("`", "'").replace("|", "\\|")
                text = f"*compiled*: `{words}`" if "compiled stage" in signature else f"`{words}`"
                operators[text].add(name)
                versions[text][version] = None
    return [f"| {t} | `{' '.join(sorted(operators[t]))}` | {', '.join(versions[t])} |" for t in sorted(operators)]


def main() -> None:
    bugs = list(known_bugs().values())
    silent = [bug for bug in bugs if not (bug.error or bug.excess)]
    print(INTRODUCTION.format(count=len(bugs), silent=len(silent)), end="")
    raising, wasting = [bug for bug in bugs if bug.error], [bug for bug in bugs if bug.excess]
    for title, group in (("Silent", silent), ("With an error", raising), ("Right, but wasteful", wasting)):
        print(f"\n## {title}\n\n| name | torch | what happens | workaround | upstream |\n|---|---|---|---|---|")
        print(*map(row, group), sep="\n")
    print(OTHERS, *other_errors(), sep="\n")


if __name__ == "__main__":
    main()
