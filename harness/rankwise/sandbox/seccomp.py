"""Linux's seccomp notifications: a filter stops chosen system calls until a listener in another process answers.

It needs no privilege, and every descendant inherits it. Once nobody listens, the chosen calls fail.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import platform
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# For each machine: its value of AUDIT_ARCH, and the number of seccomp(2).
MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}
UNSUPPORTED = (
    "audit cannot keep your files safe on this system ({}), so it has run nothing. It needs seccomp's notifications,"
    " as in Linux 5.9 or later on x86-64 or Arm, in a default container too; gVisor lacks them"
)

_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_FLAG_SPEC_ALLOW, _FLAG_NEW_LISTENER, _FLAG_WAIT_KILLABLE = 4, 8, 32
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_FIRST_X32_NUMBER = 0x40000000
_RECEIVE, _SEND, _ID_VALID, _ADD_FD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_FLAG_CONTINUE = _FLAG_SET_FD = _FLAG_SYNC_WAKE_UP = 1
_NOTIFICATION, _ANSWER = struct.Struct("QI4xi12x6Q"), struct.Struct("QqiI")


class Condition(NamedTuple):
    """Stop a call only if an argument equals one of `values`, or with `any_bit`, shares a bit with one."""

    argument: int
    values: tuple[int, ...]
    any_bit: bool = False
    # Stop it in all other cases instead. This takes one value.
    unless: bool = False


class Notification(NamedTuple):
    """A system call that has been stopped before it did anything."""

    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def _tests(condition: Condition) -> list[bytes]:
    """Filter instructions that let a call pass, or else go on to what follows them."""
    jump, count = _IF_ANY_BIT if condition.any_bit else _IF_EQUAL, len(condition.values)
    tests = [_instruction(jump, value, if_true=count - number) for number, value in enumerate(condition.values)]
    if condition.unless:
        tests = [_instruction(jump, condition.values[0], if_false=1)]
    return [_instruction(_LOAD, _ARGUMENTS_AT + 8 * condition.argument), *tests, _instruction(_RETURN, _ALLOW)]


def _program(stopped: Mapping[int, Sequence[Condition]], absent: Sequence[int]) -> list[bytes]:
    arch, _ = MACHINES[platform.machine()]
    # The 32-bit interfaces number their calls differently, and would pass unseen.
    program = [
        _instruction(_LOAD, _ARCH_AT),
        _instruction(_IF_EQUAL, arch, if_true=1),
        _instruction(_RETURN, _NO_SUCH_CALL),
        _instruction(_LOAD, _NUMBER_AT),
        _instruction(_IF_AT_LEAST, _FIRST_X32_NUMBER, if_false=1),
        _instruction(_RETURN, _NO_SUCH_CALL),
    ]
    for number in absent:
        program += [_instruction(_IF_EQUAL, number, if_false=1), _instruction(_RETURN, _NO_SUCH_CALL)]
    for number, conditions in stopped.items():
        body = [*(test for condition in conditions for test in _tests(condition)), _instruction(_RETURN, _NOTIFY)]
        program += [_instruction(_IF_EQUAL, number, if_false=len(body)), *body]
    return [*program, _instruction(_RETURN, _ALLOW)]


def install_filter(stopped: Mapping[int, Sequence[Condition]], absent: Sequence[int]) -> int:
    """Filter this process, and return the listener's descriptor. The `absent` calls fail as on an older kernel."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    instructions = _program(stopped, absent)
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    _, seccomp = MACHINES[platform.machine()]
    flags = _FLAG_NEW_LISTENER | _FLAG_SPEC_ALLOW
    # From Linux 5.19, a signal need not interrupt a call that the listener is working on.
    for attempt in (flags | _FLAG_WAIT_KILLABLE, flags):
        descriptor: int = libc.syscall(seccomp, _SET_MODE_FILTER, attempt, program)
        if descriptor >= 0:
            return descriptor
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class Listener:
    """The end at which stopped calls are answered. `FileNotFoundError` means that the caller no longer waits."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._last_thread = 0

    def receive(self) -> Notification | None:
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        fields = _NOTIFICATION.unpack(buffer)
        return Notification(fields[0], fields[1], fields[2], fields[3:])

    def is_waiting(self, call: Notification) -> bool:
        try:
            fcntl.ioctl(self.descriptor, _ID_VALID, struct.pack("Q", call.id))
        except FileNotFoundError:
            return False
        return True

    def answer(self, call: Notification, result: int | None) -> None:
        """The call returns `result`, which is an error's number if negative. With None, the kernel carries it out."""
        fields = (0, 0, _FLAG_CONTINUE) if result is None else (max(result, 0), min(result, 0), 0)
        # Taking turns with a caller on one core is several times as quick, but would gather all callers there.
        is_another, self._last_thread = call.thread != self._last_thread, call.thread
        if is_another:
            self._share_core(False)
        fcntl.ioctl(self.descriptor, _SEND, _ANSWER.pack(call.id, *fields))
        if is_another:
            self._share_core(True)

    def _share_core(self, shares: bool) -> None:
        with contextlib.suppress(OSError):  # It takes Linux 6.6.
            fcntl.ioctl(self.descriptor, _SET_FLAGS, _FLAG_SYNC_WAKE_UP if shares else 0)

    def pass_descriptor(self, call: Notification, descriptor: int, flags: int, replaced: int | None = None) -> int:
        """Give the caller a copy of a descriptor, and return its number there."""
        how = 0 if replaced is None else _FLAG_SET_FD
        request = bytearray(struct.pack("QIIII", call.id, how, descriptor, replaced or 0, flags & os.O_CLOEXEC))
        number: int = fcntl.ioctl(self.descriptor, _ADD_FD, request)
        return number
