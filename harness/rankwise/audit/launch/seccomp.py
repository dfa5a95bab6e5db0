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
from dataclasses import dataclass

# For each machine: its value of AUDIT_ARCH, and the number of seccomp(2).
MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}

_PR_SET_NO_NEW_PRIVS, _SET_MODE_FILTER = 38, 1
_FLAG_SPEC_ALLOW, _FLAG_NEW_LISTENER, _FLAG_WAIT_KILLABLE = 4, 8, 32
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCH_AT, _ARGUMENTS_AT = 0, 4, 16
_ALLOW, _NOTIFY, _NO_SUCH_CALL = 0x7FFF0000, 0x7FC00000, 0x00050000 | errno.ENOSYS
_FIRST_X32_NUMBER = 0x40000000
_RECEIVE, _SEND, _ID_VALID, _ADD_FD = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_FLAG_CONTINUE = 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")


@dataclass(frozen=True)
class Condition:
    """Stop a call only if an argument equals `value`, or with `any_bit`, shares a bit with it."""

    argument: int
    value: int
    any_bit: bool = False


@dataclass(frozen=True)
class Notification:
    """A system call that has been stopped before it did anything."""

    id: int
    thread: int
    number: int
    arguments: tuple[int, ...]


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def _program(stopped: Mapping[int, Condition | None], absent: Sequence[int]) -> list[bytes]:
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
    for number, condition in stopped.items():
        body = [_instruction(_RETURN, _NOTIFY)]
        if condition:
            load = _instruction(_LOAD, _ARGUMENTS_AT + 8 * condition.argument)
            test = _instruction(_IF_ANY_BIT if condition.any_bit else _IF_EQUAL, condition.value, if_false=1)
            body = [load, test, *body, _instruction(_RETURN, _ALLOW)]
        program += [_instruction(_IF_EQUAL, number, if_false=len(body)), *body]
    return [*program, _instruction(_RETURN, _ALLOW)]


def install_filter(stopped: Mapping[int, Condition | None], absent: Sequence[int]) -> int:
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
    """The end at which stopped calls are answered. A caller may be killed at any time, and then needs no answer."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def receive(self) -> Notification | None:
        buffer = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.descriptor, _RECEIVE, buffer)
        except (FileNotFoundError, InterruptedError):
            return None
        identifier, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
        return Notification(identifier, thread, number, tuple(arguments))

    def is_waiting(self, call: Notification) -> bool:
        try:
            fcntl.ioctl(self.descriptor, _ID_VALID, struct.pack("Q", call.id))
        except FileNotFoundError:
            return False
        return True

    def let_through(self, call: Notification) -> None:
        self._answer(call, 0, 0, _FLAG_CONTINUE)

    def succeed(self, call: Notification, value: int = 0) -> None:
        """The call returns `value`, and the kernel does not carry it out."""
        self._answer(call, value, 0, 0)

    def fail(self, call: Notification, error: int) -> None:
        self._answer(call, 0, -error, 0)

    def pass_descriptor(self, call: Notification, descriptor: int, flags: int) -> int:
        """Give the caller a copy of a descriptor, and return its number there."""
        request = bytearray(struct.pack("QIIII", call.id, 0, descriptor, 0, flags & os.O_CLOEXEC))
        number: int = fcntl.ioctl(self.descriptor, _ADD_FD, request)
        return number

    def _answer(self, call: Notification, value: int, error: int, flags: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(self.descriptor, _SEND, struct.pack("QqiI", call.id, value, error, flags))
