"""The report on one operator or one run of programs, for the terminal, the JSON and the results file."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from rankwise.operators.engine.fault import Fault
from rankwise.operators.options import OpsOptions, is_case
from rankwise.operators.outcome import RANKING, Kind
from rankwise.ranks.job_result import RankLog
from rankwise.records.results import Result

NO_BACKWARD = "backward never ran, so no gradient was compared"


@dataclass(frozen=True)
class Report:
    """All that was found out about one operator, or about a run of random programs."""

    name: str
    options: OpsOptions
    # How the trials ended on the long-lived ranks.
    counts: Counter[Kind]
    faults: tuple[Fault[Any], ...]
    # The crashes that fresh ranks did not repeat.
    unconfirmed: tuple[str, ...]
    # What passing trials did not compare, and how many of them.
    unjudged: Counter[str]
    ran_backward: bool
    # The first error with which torch declined a trial.
    declined: str
    seconds: float
    logs: Sequence[RankLog]
    # The digest of a case file, as it was before the first trial.
    case_digest: str | None
    # The digest of each of the user's files that the ranks imported.
    imports: dict[str, str]

    @property
    def verdict(self) -> Kind:
        kinds = {fault.outcome.kind for fault in self.faults} | ({"pass"} if self.counts["pass"] else set())
        return next((kind for kind in RANKING if kind in kinds), "unsupported")

    @property
    def notes(self) -> list[str]:
        notes = [f"not compared in {count} trials: {what}" for what, count in self.unjudged.items()]
        notes += [f"seen once, but not on fresh ranks: {what}" for what in self.unconfirmed]
        if self.verdict == "pass" and not self.ran_backward:
            notes.append(NO_BACKWARD)
        if self.verdict == "unsupported":
            nothing = "no sample takes a second size" if self.options.is_dynamic else "no sample has a tensor to place"
            notes.append(self.declined.partition("\n")[0][:200] or nothing)
        return notes

    def as_result(self, run: str) -> Result:
        faults = sorted(self.faults, key=lambda fault: (RANKING.index(fault.outcome.kind), fault.signature))
        ranks_backend = self.logs[0].config.backend
        details: dict[str, Any] = {
            "verdict": self.verdict,
            "trials": self.counts.total(),
            "outcomes": dict(self.counts),
            "notes": self.notes,
            "faults": [fault.as_json(ranks_backend) for fault in faults],
            "flags": self.options.flags(),
        }
        named = "" if self.options.programs else f"{shlex.quote(self.name)} "
        if is_case(self.name):
            details |= {"case_sha256": self.case_digest, "imports": self.imports}
        return Result(
            self.options.result_name(self.name),
            "failed" if faults else "passed" if self.verdict == "pass" else "skipped",
            version("torch"),
            run,
            seconds=round(self.seconds, 3),
            # With all causes in it, a report shows a new one beside an old one as a change.
            signature="; ".join(fault.signature for fault in faults) or None,
            message="\n".join([*(str(fault.verdict) for fault in faults), *self.notes]),
            failing_rank=next((rank for fault in faults for rank in fault.outcome.ranks), None),
            backend=ranks_backend,
            devices=[log.config.device for log in self.logs],
            torch_paths=sorted({log.torch_path for log in self.logs if log.torch_path}),
            rerun=f"rankwise ops {named}{self.options.flags()}",
            details=details,
        )
