"""PgBouncer in transaction mode, in front of a test's server."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

from devtools.ports import free_port
from tests.support import wait_until

_CONFIG = """
[databases]
* = host={server.host} port={server.port} user={server.user} password={server.password}

[pgbouncer]
listen_addr = {server.host}
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = {size}
server_round_robin = 1
log_connections = 0
log_disconnections = 0
"""


@contextmanager
def pgbouncer(server, size=4):
    """Gives its port."""
    program = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    assert program, "This test needs PgBouncer."
    port, config = free_port(), server.folder / "pgbouncer.ini"
    config.write_text(_CONFIG.format(server=server, port=port, size=size))
    # It refuses to run as root, as the server does.
    with subprocess.Popen(
        [program, config], user=server.folder.stat().st_uid if os.geteuid() == 0 else None
    ) as process:
        try:
            wait_until(lambda: _accepts(server.host, port), message="PgBouncer to listen")
            yield port
        finally:
            process.kill()


def _accepts(host, port):
    with socket.socket() as client:
        return client.connect_ex((host, port)) == 0
