"""Runs the code that a test sends, in the directory that is its argument.

Each line of standard input is a JSON string of statements. The answer is one line: the value of
the last statement, or the name of the errno that ended them.
"""

import ast
import ctypes
import errno
import fcntl
import json
import mmap
import os
import signal
import struct
import sys
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
FLOCK = "hhqqi"


def once(function, *arguments):
    """Calls the C library, where Python would call again after EINTR."""
    result = getattr(libc, function)(*arguments)
    if result < 0:
        raise OSError(ctypes.get_errno(), function)
    return result


def lock(fd, command, kind, start=0, length=0):
    """Makes one fcntl(2) call on a lock. For F_GETLK, returns what is in the way."""
    buffer = ctypes.create_string_buffer(struct.pack(FLOCK, kind, 0, start, length, 0), 32)
    once("fcntl", fd, command, buffer)
    kind, _, start, length, _ = struct.unpack_from(FLOCK, buffer)
    if command == fcntl.F_GETLK and kind != fcntl.F_UNLCK:
        return "read" if kind == fcntl.F_RDLCK else "write", start, length
    return None


def catch(*signals):
    """Installs handlers that do nothing, without SA_RESTART."""
    for number in signals:
        signal.signal(number, lambda *_: None)


names = {"once": once, "lock": lock, "catch": catch, "Path": Path, "mmap": mmap.mmap, "os": os}
names |= {"flock": fcntl.flock}
for module in os, fcntl, signal:
    names |= {name: value for name, value in vars(module).items() if name.isupper()}

os.chdir(sys.argv[1])
os.umask(0o022)
for line in sys.stdin:
    code = ast.parse(json.loads(line))
    last = (
        code.body.pop().value
        if isinstance(code.body[-1], ast.Expr)
        else ast.parse("None").body[0].value
    )
    try:
        exec(compile(code, "test", "exec"), names)
        answer = eval(compile(ast.Expression(last), "test", "eval"), names)
    except OSError as error:
        answer = errno.errorcode[error.errno]
    print(answer, flush=True)
