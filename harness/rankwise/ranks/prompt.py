"""Runs in a rank: give pdb the user's terminal, one rank at a time."""

import contextlib
import fcntl
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

from rankwise.internals.imports import after_import
from rankwise.ranks.protocol import Debugging, Prompt


class NoTerminal(BaseException):
    """A rank has come to a prompt that nobody could answer. It is no Exception, which the test might catch."""


class Prompts:
    """Takes over every prompt of pdb in this process: that of `breakpoint()`, of torch, and of pytest."""

    def __init__(self, debugging: Debugging, rank: int, folder: Path, report: Callable[[Prompt], None]) -> None:
        self._debugging = debugging
        self._rank = rank
        self._folder = folder
        self._report = report
        self._is_open = False
        after_import("pdb", self._patch)

    def _patch(self, pdb: Any) -> None:
        interaction = pdb.Pdb.interaction

        def in_turn(debugger: Any, *args: Any) -> None:
            __tracebackhide__ = True
            if self._is_open or not debugger.use_rawinput:  # A debugger with files of its own needs no terminal.
                interaction(debugger, *args)
                return
            with self._terminal():
                debugger.prompt, debugger.stdin, debugger.stdout = f"(rank {self._rank}) ", sys.stdin, sys.stdout
                debugger.quitting = False
                try:
                    interaction(debugger, *args)
                finally:
                    if debugger.quitting:
                        self._quit()

        pdb.Pdb.interaction = in_turn

    def post_mortem(self, error: BaseException, text: str) -> None:
        """With `--pdb`: open on the rank that fails first. The others wait for it, and so stay alive."""
        if not self._debugging.on_failure or isinstance(error, NoTerminal):
            return
        if not self._debugging.terminal:
            print(f"rankwise: no prompt for --pdb: {self._debugging.why_not}", file=sys.stderr)
            return
        with self._terminal():
            if (claim := self._folder / "failed-first").exists():
                return
            claim.touch()
            import pdb

            print(f"\n{text}\nrank {self._rank} failed first", flush=True)
            debugger = pdb.Pdb()
            debugger.prompt = f"(rank {self._rank}) "
            debugger.reset()
            debugger.interaction(None, error.__traceback__)
            if debugger.quitting:
                self._quit()

    def stop_in_test(self, name: str) -> None:
        """With `--trace`: stop on the first line of the next call of this test method."""

        def on_call(frame: FrameType, event: str, argument: object) -> Any:
            own = frame.f_code.co_name
            if not (own.startswith("test") and name.startswith(own)):
                return None
            import pdb

            debugger = pdb.Pdb()
            debugger.set_trace(frame)
            return debugger.trace_dispatch

        if self._debugging.at_start:
            sys.settrace(on_call)

    def wait_until_closed(self) -> None:
        """A rank that has finished stays while another has a prompt."""
        if self._debugging.terminal:
            with self._turn():
                pass

    def _quit(self) -> None:
        self._report(Prompt("quit"))
        time.sleep(60)  # The controller ends all ranks.

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with (self._folder / "prompt").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def _terminal(self) -> Iterator[None]:
        """Wait for this rank's turn, and make the terminal its three streams."""
        __tracebackhide__ = True
        if not self._debugging.terminal:
            raise NoTerminal(f"rank {self._rank} has stopped for a debugger, but {self._debugging.why_not}")
        self._report(Prompt("opened"))
        with self._turn(), contextlib.ExitStack() as restore:
            restore.callback(self._report, Prompt("closed"))
            # It is not this process's controlling terminal, so job control does not stop a rank that reads it.
            terminal = os.open(self._debugging.terminal, os.O_RDWR | os.O_NOCTTY)
            restore.callback(os.close, terminal)
            for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
                saved = os.dup(descriptor)
                restore.callback(os.close, saved)
                restore.callback(os.dup2, saved, descriptor)
                restore.callback(setattr, sys, name, getattr(sys, name))
                os.dup2(terminal, descriptor)
                stream = open(descriptor, "w" if descriptor else "r", buffering=1, closefd=False)  # noqa: SIM115
                setattr(sys, name, restore.enter_context(stream))
            self._is_open = True
            restore.callback(setattr, self, "_is_open", False)
            yield
