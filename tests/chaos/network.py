"""Hosts in network namespaces of the test's own making, joined by a bridge. None has a route to anywhere else."""

import ctypes
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

IP = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")


def obstacle():
    """Why this process cannot make namespaces, or None if it can."""
    if os.geteuid():
        return "it needs root"
    if not IP:
        return "it needs the ip command, from iproute2"
    try:
        with Network():
            return None
    except subprocess.CalledProcessError:
        return "this machine does not let root make network namespaces"


class Network(ExitStack):
    """The host "hub" holds the bridge, at `address`. Leaving the `with` block removes every host."""

    address = "192.0.2.1"  # From a range that is reserved for examples.

    def __enter__(self):
        self._prefix, self._hosts = f"queuety-{secrets.token_hex(4)}-", 0
        with ExitStack() as undo:
            undo.push(self)
            self._make("hub")
            self._ip("hub", "link add name switch type bridge")
            self._bring_up("hub", "switch")
            undo.pop_all()
        return self

    def add(self, host):
        self._make(host)
        self._ip("hub", f"link add name {host} type veth peer name eth0 netns {self._prefix}{host}")
        self._bring_up(host, "eth0")
        self.mend(host)

    def cut(self, host):
        """Its link stays up and its packets vanish, so that neither end is told."""
        self._ip("hub", f"link set dev {host} nomaster")

    def mend(self, host):
        self._ip("hub", f"link set dev {host} master switch up")

    @contextmanager
    def on(self, host):
        """The sockets and processes that this thread makes meanwhile belong to `host`."""
        with Path("/proc/thread-self/ns/net").open() as home, Path(f"/run/netns/{self._prefix}{host}").open() as away:
            _enter(away)
            try:
                yield
            finally:
                _enter(home)

    def _make(self, host):
        subprocess.run([IP, "netns", "add", self._prefix + host], check=True)
        self.callback(subprocess.run, [IP, "netns", "delete", self._prefix + host], check=True)
        self._ip(host, "link set dev lo up")

    def _bring_up(self, host, device):
        self._hosts += 1
        self._ip(host, f"address add 192.0.2.{self._hosts}/24 dev {device}")
        self._ip(host, f"link set dev {device} up")

    def _ip(self, host, words):
        subprocess.run([IP, "-netns", self._prefix + host, *words.split()], check=True)


def _enter(namespace):
    # os.setns needs Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")
