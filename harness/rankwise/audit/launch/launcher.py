"""The launcher: it runs an audit's commands in the sandbox, and gathers what they tried to change."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

from rankwise.audit.launch.excuses import raise_if_excused
from rankwise.audit.launch.failure import ScriptFailed, output_of
from rankwise.audit.launch.inject import environment_with_agent
from rankwise.audit.launch.originals import refuse_while_originals_wait
from rankwise.audit.launch.watch import Watch
from rankwise.audit.runs import Resume, Run
from rankwise.audit.trace.messages import TrainingProgress
from rankwise.sandbox.client import Sandbox, open_sandbox
from rankwise.sandbox.protocol import Effects


class Launcher:
    def __init__(self, sandbox: Sandbox) -> None:
        self.records = sandbox.records
        # Over all runs: what the script wrote or removed, the new files that another program took over, and the
        # services that the script was kept from.
        self.files: set[str] = set()
        self._taken_over: set[str] = set()
        self._refused: dict[str, None] = {}
        self._sandbox = sandbox

    @property
    def notes(self) -> list[str]:
        notes = [
            f"another program has taken over the new file {name}, so it stays" for name in sorted(self._taken_over)
        ]
        if self._refused:
            notes.append(f"the script was kept from {', '.join(self._refused)}, and went on without")
        if self._sandbox.allows_network:
            notes.append("with --allow-network, the script's uploads and deletions were real, once for each run")
        return notes

    def run(
        self, run: Run, timeout: float, show_step: Callable[[int], None]
    ) -> tuple[Mapping[int, TrainingProgress], Effects]:
        """Run a command until every rank has taken its steps, or it ends. Its files stay until `discard`."""
        is_offline = not self._sandbox.allows_network
        self._sandbox.start(run.spec.command, environment_with_agent(run), run.log, isinstance(run.spec, Resume))
        try:
            try:
                processes = Watch(run, self._sandbox.poll, show_step).until_done(timeout)
            finally:
                activity = self._sandbox.end()
        except ScriptFailed as failure:
            raise_if_excused(failure.message, failure.detail, activity, is_offline)
            failure.read = activity.read
            raise
        if activity.refused and not any(progress.steps for progress in processes.values()):
            raise_if_excused("it ended before its first step", output_of(run), activity, is_offline)
        self._refused |= dict.fromkeys(activity.refused)
        return processes, activity

    def discard(self) -> None:
        """Let the next run start from the user's files."""
        discarded = self._sandbox.discard()
        self.files |= _worth_naming(discarded.paths)
        self._taken_over |= set(map(shown, discarded.taken_over))


@contextlib.contextmanager
def open_launcher(say: Callable[[str], None], allows_network: bool = False) -> Iterator[Launcher]:
    refuse_while_originals_wait(Path.cwd())
    with open_sandbox(allows_network) as sandbox:
        if names := _worth_naming(sandbox.left_behind):
            say(f"an earlier audit in this folder was killed; removed what it had made: {', '.join(sorted(names))}")
        yield Launcher(sandbox)


def shown(path: str) -> str:
    name = os.path.relpath(path) if Path(path).is_relative_to(Path.cwd()) else path
    return os.fsencode(name).decode(errors="replace")


def _worth_naming(paths: Collection[str]) -> set[str]:
    """The paths to show: no temporary file of the script, and no folder whose files are named."""
    temporary = {os.path.realpath(tempfile.gettempdir()), "/dev/shm"} - {os.getcwd()}
    hidden = tuple(f"{path}/" for path in paths if os.path.dirname(path) in temporary and not os.path.lexists(path))
    named = {path for path in paths if not f"{path}/".startswith(hidden)}
    return set(map(shown, named - set(map(os.path.dirname, named))))
