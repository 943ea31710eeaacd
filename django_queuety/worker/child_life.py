"""A child's life as a process: its set-up, its signals, its forks and its exit."""

import atexit
import gc
import os
import pickle
import signal
import sys
import threading
import traceback
from contextlib import suppress
from typing import NoReturn

import django
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured

from django_queuety.worker import launch
from django_queuety.worker.channel import Channel
from django_queuety.worker.config import WorkerConfig
from django_queuety.worker.janitor import kill_tree, stop_signals
from django_queuety.worker.protocol import Start, Surroundings
from django_queuety.worker.slots import Slots

_THREADS_SECONDS = 2.0  # How long threads that handlers left behind may hold up the exit hooks.


def main() -> NoReturn:
    channel, slots = launch.inherit()
    try:
        start = _wait_for_start(channel)
        if start.surroundings is not None:
            _set_up_django(start.surroundings)
        _leave_stopping_to_the_coordinator()
        _keep_forks_out(channel, slots)
        dismissed = _serve(channel, slots, start.config)
    except BaseException:
        try:
            traceback.print_exc()
        finally:
            _exit_at_once(1)
    if not dismissed:  # The coordinator is gone, so nobody could record what the handlers go on to do.
        _flush_streams()
        kill_tree(os.getpid())
        _exit_at_once(1)
    _exit_with_hooks()


def _serve(channel: Channel, slots: Slots, config: WorkerConfig) -> bool:
    # These need the models, and a bare interpreter imports this module before it has set Django up.
    from django_queuety.worker import connections, log
    from django_queuety.worker.child import Child

    connections.tune(config.id)
    log.configure(config.verbosity)
    gc.freeze()  # What start-up made stays, so the collector need not walk it again and again.
    return Child(channel, slots, config).serve()


def _wait_for_start(channel: Channel) -> Start:
    while not (messages := channel.take()):
        if not channel.read():
            _exit_at_once(1)
    [start] = messages
    assert isinstance(start, Start)
    return start


def _set_up_django(surroundings: Surroundings) -> None:
    sys.argv = surroundings.argv  # Settings often ask whether "test" is among them.
    try:
        settings.INSTALLED_APPS  # noqa: B018 - this loads the settings module.
    except (ImproperlyConfigured, ImportError) as error:
        # The parent called `settings.configure()`, or its module loads only after some set-up of the script's.
        if lost := [name for name, value in surroundings.settings.items() if value is None]:
            raise ImproperlyConfigured(
                f"A worker's process cannot load the settings module, and cannot be given {', '.join(lost)}, "
                "which pickle refuses. Start the worker with `manage.py queuety_worker`."
            ) from error
        settings.configure(**{name: pickle.loads(value) for name, value in surroundings.settings.items() if value})
    for alias, name in surroundings.database_names.items():
        settings.DATABASES[alias]["NAME"] = name  # A test runner changes them after the settings are read.
    django.setup()


def _leave_stopping_to_the_coordinator() -> None:
    """Take no notice of the signals that stop a worker. The processes that handlers start heed them as usual."""
    # A handler that does nothing is not inherited by programs, as SIG_IGN would be.
    usual = {number: signal.signal(number, lambda *_: None) for number in stop_signals()}
    if sys.platform == "win32":
        return
    forking = threading.local()

    def hold() -> None:
        # A signal that reached a fork before `restore` would be lost, and a Pool would wait for it for ever.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, usual)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        while usual:  # A fork's own forks keep whatever it has set since.
            number, action = usual.popitem()
            signal.signal(number, signal.SIG_DFL if action is None else action)
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore)


def _keep_forks_out(channel: Channel, slots: Slots) -> None:
    """A fork must not speak for its parent, nor keep the socket open when its parent has died."""
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=channel.socket.close)
        os.register_at_fork(after_in_child=slots.detach)


def _exit_with_hooks() -> NoReturn:
    """End as any command does. The coordinator kills a child that takes too long over it."""

    def stop_waiting_for_threads() -> None:
        atexit._run_exitfuncs()
        _exit_at_once(0)

    # Python waits for threads before it runs the hooks. The hook that is registered last is run first.
    timer = threading.Timer(_THREADS_SECONDS, stop_waiting_for_threads)
    timer.daemon = True
    timer.start()
    atexit.register(timer.cancel)
    sys.exit(0)


def _exit_at_once(status: int) -> NoReturn:
    _flush_streams()
    os._exit(status)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # A handler may have closed it, or put anything in its place.
            stream.flush()
