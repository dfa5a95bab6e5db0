"""Take a search to its end, on new ranks whenever the old ones are lost."""

import itertools
import tempfile
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rankwise.internals import dynamo
from rankwise.operators.engine.fault import Found, Search
from rankwise.operators.engine.runner import StageStarted, TrialRunner
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import Outcome
from rankwise.ranks.job_result import JobResult, RankLog
from rankwise.ranks.pool import MAX_TIMEOUT, Pool
from rankwise.ranks.rank_context import RankContext
from rankwise.records.errors import InternalError, UsageError
from rankwise.runner.imports import imported_files
from rankwise.runner.runner import second_timeout


@dataclass(frozen=True)
class _Ended:
    found: Any


@dataclass(frozen=True)
class _Follow:
    """The ranks' task. It hands the search the outcomes that earlier ranks got, and runs the rest."""

    search: Callable[[TrialRunner], Search[Any]]
    options: OpsOptions
    history: tuple[Outcome, ...]

    def __call__(self, context: RankContext) -> None:
        warnings.simplefilter("ignore")
        context.init_process_group()
        runner = TrialRunner(context, self.options)
        try:
            _refuse_unknown_backend(self.options.backend)
            self._follow(runner)
        except StopIteration as end:
            runner.tell(_Ended(end.value))
        except UsageError as error:
            runner.tell(error)

    def _follow(self, runner: TrialRunner) -> None:
        search = self.search(runner)
        run = next(search)
        for outcome in self.history:
            run = search.send(outcome)
        while True:
            runner.enter("parallel")
            outcome = run(runner)
            runner.tell(outcome)
            if outcome.needs_new_ranks:
                return
            run = search.send(outcome)


def _refuse_unknown_backend(name: str | None) -> None:
    if name not in (None, *dynamo.backend_names()):
        raise UsageError(f"no compile backend {name!r}; there are {', '.join(dynamo.backend_names())}")


class Driver:
    """Runs searches from the controller, each on ranks of its own. `warm` names what their parents import ahead."""

    def __init__(self, pool: Pool, options: OpsOptions, warm: Sequence[str]) -> None:
        self.pool = pool
        self.options = options
        self.warm = ["compile", "dtensor", *warm, *(["inductor"] if options.backend == "inductor" else [])]
        # Those of the last job.
        self.logs: Sequence[RankLog] = ()
        # The digest of each of the user's files that the ranks imported.
        self.imports: dict[str, str] = {}

    def complete(
        self, search: Callable[[TrialRunner], Search[Found]], progress: Callable[[int], None] = lambda done: None
    ) -> Found:
        """After the first timeout, new ranks make the same calls with more time. Only a timeout of those is a hang."""
        history: list[Outcome] = []
        options = self.options
        while True:
            job_result = self._run(_Follow(search, options, tuple(history)), progress)
            messages = job_result.logs[0].messages
            outcomes = [each for each in messages if isinstance(each, Outcome)]
            if job_result.failures and not (outcomes and outcomes[-1].needs_new_ranks):
                outcomes.append(outcome_of_lost_ranks(job_result))
            elif ends := [each for each in messages if isinstance(each, _Ended)]:
                found: Found = ends[0].found
                return found
            if outcomes[-1].kind == "hang" and options is self.options:
                options = replace(options, timeout=second_timeout(options.timeout))
            else:
                history += outcomes

    def _run(self, task: _Follow, progress: Callable[[int], None]) -> JobResult:
        done = itertools.count(len(task.history) + 1)

        def on_message(rank: int, message: object) -> None:
            if isinstance(message, Outcome):
                progress(next(done))

        ranks = self.options.mesh.world_size
        with tempfile.TemporaryDirectory(prefix="rankwise-", ignore_cleanup_errors=True) as folder:
            job_result = self.pool.run(
                task, ranks, Path(folder), MAX_TIMEOUT, self.warm, on_message=on_message, disposable=True
            )
        self.logs = job_result.logs
        messages = [message for log in job_result.logs for message in log.messages]
        self.imports = imported_files(messages) | self.imports
        if refusals := [each for each in messages if isinstance(each, UsageError)]:
            raise refusals[0]
        return job_result


def outcome_of_lost_ranks(job_result: JobResult) -> Outcome:
    """The outcome of the trial in which the ranks crashed or timed out. Any other failure is rankwise's own."""
    cause = job_result.failures[0]
    steps = [each for each in job_result.logs[0].messages if isinstance(each, StageStarted | Outcome)]
    if (cause.kind == "raised" and not cause.consequence) or not steps or isinstance(steps[-1], Outcome):
        raise InternalError.of(cause.summary, cause.detail)
    return Outcome(
        "crash" if cause.kind == "crash" else "hang",
        steps[-1].stage,
        where="in a second launch" if steps[-1].in_second_launch else "",
        in_second_launch=steps[-1].in_second_launch,
        message=cause.headline,
        detail=cause.detail,
        ranks=job_result.ranks_involved(cause),
        needs_new_ranks=True,
    )
