"""Runs a server on the listening socket that is its standard input, and lets it open no other.

Temporal's time-skipping server always asks to listen on every interface. On Linux, a seccomp filter
can answer its system calls in the kernel's place, with no privileges and no compiler. A filter can
only return an error or zero, and zero is the file descriptor of standard input. So `socket` returns
the socket that the parent has bound to loopback, and `bind` succeeds without doing anything.

This file is run as a script, with the server's command as its arguments.
"""

import ctypes
import errno
import os
import platform
import signal
import socket
import struct
import sys
from typing import NamedTuple


class _Machine(NamedTuple):
    """The kernel's numbers for an architecture and for its system calls."""

    architecture: int
    socket: int
    bind: int
    close: int


_MACHINES = {
    "x86_64": _Machine(0xC000003E, socket=41, bind=49, close=3),
    "aarch64": _Machine(0xC00000B7, socket=198, bind=200, close=57),
}

# From linux/prctl.h, linux/seccomp.h and linux/filter.h.
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS = 1, 22, 38
_MODE_FILTER = 2
_KILL, _ERRNO, _ALLOW = 0x80000000, 0x00050000, 0x7FFF0000
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_CALL, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16


def is_supported() -> bool:
    return sys.platform == "linux" and platform.machine() in _MACHINES


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, skip_if_true, skip_if_false, value)


def _answer(call: int, first_argument: int, error: int) -> list[bytes]:
    """Instructions that skip this system call and return the error, or zero."""
    return [
        _instruction(_LOAD, _CALL),
        _instruction(_JUMP_IF_EQUAL, call, skip_if_false=3),
        _instruction(_LOAD, _FIRST_ARGUMENT),
        _instruction(_JUMP_IF_EQUAL, first_argument, skip_if_false=1),
        _instruction(_RETURN, _ERRNO | error),
    ]


def _filter(machine: _Machine) -> list[bytes]:
    return [
        _instruction(_LOAD, _ARCHITECTURE),
        _instruction(_JUMP_IF_EQUAL, machine.architecture, skip_if_true=1),
        _instruction(_RETURN, _KILL),  # Another architecture has other numbers for its calls.
        *_answer(machine.socket, socket.AF_INET6, errno.EAFNOSUPPORT),
        *_answer(machine.socket, socket.AF_INET, 0),
        *_answer(machine.bind, 0, 0),
        *_answer(machine.close, 0, 0),  # Java opens and closes a socket to see if IPv4 works.
        _instruction(_RETURN, _ALLOW),
    ]


def _prctl(option: int, first: int, second: int = 0) -> None:
    arguments = map(ctypes.c_ulong, (first, second, 0, 0))
    if ctypes.CDLL(None, use_errno=True).prctl(option, *arguments):
        sys.exit(f"this system refuses a seccomp filter: {os.strerror(ctypes.get_errno())}")


def _main(command: list[str]) -> None:
    instructions = _filter(_MACHINES[platform.machine()])
    code = ctypes.create_string_buffer(b"".join(instructions))
    program = ctypes.create_string_buffer(
        struct.pack("HP", len(instructions), ctypes.addressof(code))
    )
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # The server ends with pytest, however that ends.
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _MODE_FILTER, ctypes.addressof(program))
    os.execv(command[0], command)


if __name__ == "__main__":
    _main(sys.argv[1:])
