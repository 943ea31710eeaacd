"""Starting a child as an ordinary program, and handing it its socket and its shared memory.

A worker that was started from a command line runs that same line again, as `runserver` does, so whatever the
project's script sets up is there for handlers. A test or a script that uses `call_command` must not be run again,
so there the child is a bare interpreter that is told what its parent has.

`multiprocessing` is not used. Its children would impose its start method on handlers, skip exit hooks, and be
refused to a daemonic process.
"""

import json
import os
import pickle
import secrets
import socket
import subprocess
import sys
import tempfile
from mmap import mmap
from pathlib import Path
from typing import Any, NamedTuple

from django.conf import settings
from django.db import connections

from django_queuety.worker.channel import Channel
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.protocol import Start, Surroundings
from django_queuety.worker.slots import Slots

_VARIABLE = "QUEUETY_CHILD"
_BARE_PROGRAM = (
    f"import json, os, sys; sys.path[:] = json.loads(os.environ['{_VARIABLE}'])['path']; "
    "from django_queuety.worker.child_life import main; main()"
)


class Launched(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Channel
    slots: Slots


class _Inheritance(NamedTuple):
    """What a child finds in its environment."""

    socket: int
    memory: Any  # A descriptor, or on Windows a name.
    memory_bytes: int
    path: list[str]


def repeatable_command(argv: list[str]) -> tuple[str, ...]:
    """The interpreter's arguments that run this management command again, or none if they cannot be told.

    `argv` is what Django was given. A script that made it up, or that a profiler runs, is not repeated.
    """
    main = sys.modules["__main__"]
    script, spec = getattr(main, "__file__", None), getattr(main, "__spec__", None)
    program, command, *arguments = argv
    if script is None or Path(script).name != Path(program).name or command not in sys.orig_argv:
        return ()
    arguments = [command, *arguments]
    if program in sys.orig_argv:  # The script may have taken options of its own out of `sys.argv`.
        arguments = sys.orig_argv[sys.orig_argv.index(program) + 1 :]
    if spec is not None and spec.name != "__main__":
        return "-m", spec.name, *arguments
    # Resolved now, so that a deploy which moves a link does not mix two releases in one worker.
    return (str(Path(script).resolve()), *arguments) if Path(script).is_file() else ()


class Launcher:
    def __init__(self, config: WorkerConfig) -> None:
        self._memory_bytes = Slots.bytes_for(sum(config.slots.values()))
        self._start = Start(config, None if config.command else _surroundings())
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # Such as -O, -W and -X.
        self._arguments = [*flags, *(config.command or ("-P", "-c", _BARE_PROGRAM, "queuety_worker"))]

    def launch(self) -> Launched:
        ours, theirs = socket.socketpair()
        try:
            with theirs:
                process, memory = self._start_process(theirs)
        except OSError:
            ours.close()
            raise
        ours.setblocking(False)
        channel = Channel(ours)
        channel.send(self._start)
        return Launched(process, channel, Slots(memory))

    if sys.platform == "win32":

        def _start_process(self, theirs: socket.socket) -> tuple[subprocess.Popen[bytes], mmap]:
            name = f"queuety-{secrets.token_hex(16)}"
            memory = mmap(-1, self._memory_bytes, tagname=name)
            theirs.set_inheritable(True)
            # A virtual environment's python.exe only starts the real one, which would have another process id.
            process = subprocess.Popen(
                [getattr(sys, "_base_executable", sys.executable), *self._arguments],
                env=self._environment(theirs, name) | {"__PYVENV_LAUNCHER__": sys.executable},
                stdin=subprocess.DEVNULL,
                stdout=sys.__stdout__,
                stderr=sys.__stderr__,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]}),
                creationflags=subprocess.CREATE_NEW_PROCESS_GROUP,
            )
            return process, memory

    else:

        def _start_process(self, theirs: socket.socket) -> tuple[subprocess.Popen[bytes], mmap]:
            # A container may have no folder to write in, and Linux needs none.
            in_memory = getattr(os, "memfd_create", None)
            with open(in_memory("queuety"), "r+b") if in_memory else tempfile.TemporaryFile() as file:
                file.truncate(self._memory_bytes)
                memory = mmap(file.fileno(), self._memory_bytes)
                process = subprocess.Popen(
                    [sys.executable, *self._arguments],
                    env=self._environment(theirs, file.fileno()),
                    stdin=subprocess.DEVNULL,
                    pass_fds=(theirs.fileno(), file.fileno()),
                    start_new_session=True,  # Signals for the worker's group, and for a handler's, stay apart.
                )
            return process, memory

    def _environment(self, theirs: socket.socket, memory: int | str) -> dict[str, str]:
        path = [str(folder) or os.getcwd() for folder in sys.path]
        inheritance = _Inheritance(theirs.fileno(), memory, self._memory_bytes, path)
        return {**os.environ, _VARIABLE: json.dumps(inheritance._asdict())}


def is_child() -> bool:
    return _VARIABLE in os.environ


def inherit() -> tuple[Channel, Slots]:
    """In a child, take what its parent left for it. Programs that handlers start get none of it."""
    inheritance = _Inheritance(**json.loads(os.environ.pop(_VARIABLE)))
    connection = socket.socket(fileno=inheritance.socket)
    connection.set_inheritable(False)
    connection.setblocking(True)
    if sys.platform == "win32":
        memory = mmap(-1, inheritance.memory_bytes, tagname=inheritance.memory)
    else:
        memory = mmap(inheritance.memory, inheritance.memory_bytes)
        os.close(inheritance.memory)
    return Channel(connection), Slots(memory)


def _surroundings() -> Surroundings:
    names = {wrapper.alias: wrapper.settings_dict["NAME"] for wrapper in connections.all()}
    is_own = settings.is_overridden  # type: ignore[misc]
    own = [name for name in dir(settings) if name.isupper() and name != "SETTINGS_MODULE" and is_own(name)]
    return Surroundings(sys.argv, names, {name: _pickled(getattr(settings, name)) for name in own})


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None
