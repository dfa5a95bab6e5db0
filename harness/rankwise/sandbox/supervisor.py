"""Answer the stopped calls of one run, one at a time, so that no call comes between looking at a file and using it."""

import errno
import os

from rankwise.records.errors import UsageError
from rankwise.sandbox import disks
from rankwise.sandbox.calls import Opened, Result, RunState, SystemCall
from rankwise.sandbox.seccomp import Notification
from rankwise.sandbox.syscalls import BY_NUMBER


class CallSupervisor:
    def __init__(self, context: RunState) -> None:
        self._context, self._listener = context, context.listener
        # Before Linux 5.19, a signal can take a caller away from a call that has been carried out. The call then
        # comes again, and gets the result that it missed.
        self._missed: dict[tuple[object, ...], int | Opened] = {}

    def answer(self, call: Notification) -> None:
        """A `UsageError` means that the call must not be made, and that the run must end."""
        result = self._missed.pop(call[1:], None) if self._missed else None
        if result is None:
            result = self._carry_out(call)
        try:
            if isinstance(result, Opened):
                result = self._hand_over(call, result)
            self._listener.answer(call, result)
        except (FileNotFoundError, ProcessLookupError, InterruptedError):
            # An error has changed nothing, and may be due to the interruption.
            if isinstance(result, Opened) or (result is not None and result >= 0):
                self._missed[call[1:]] = result

    def close(self) -> None:
        os.close(self._listener.descriptor)
        for result in self._missed.values():
            if isinstance(result, Opened):
                os.close(result.descriptor)

    def _carry_out(self, call: Notification) -> Result:
        try:
            return BY_NUMBER[call.number].handle(SystemCall(self._context, call), call.arguments)
        except OSError as error:
            if error.errno in disks.FULL:
                raise disks.full_disk(self._folder_of(error.filename)) from None
            return -(error.errno or errno.EIO)
        except UsageError:
            if self._listener.is_waiting(call):  # A caller that was just killed cannot be read either.
                raise
            return -errno.EIO

    def _folder_of(self, path: str | None) -> str:
        ledger = self._context.files.ledger
        folder = os.path.dirname(path or ledger.home)
        return ledger.stores.get(folder, folder)

    def _hand_over(self, call: Notification, opened: Opened) -> int:
        try:
            number = self._listener.pass_descriptor(call, *opened)
        except OSError as error:
            if error.errno not in (errno.EMFILE, errno.EBADF):
                raise
            number = -errno.EMFILE
        os.close(opened.descriptor)
        return number
