"""A loopback proxy in front of the test's PostgreSQL, which can cut a connection at a commit, or forge its id."""

import select
import socket
import socketserver
import struct
import threading
from contextlib import suppress

_KEY_DATA = b"K\0\0\0\x0c"  # The start of the message that gives a client its server's process id.


class Proxy(socketserver.ThreadingTCPServer):
    """`process_ids` are told to the next clients, one each, in place of the ids that the target gives them."""

    def __init__(self, target, process_ids=()):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = target
        self.port = self.server_address[1]
        self.cuts = 0
        self.closing = False
        self.process_ids = iter(process_ids)
        self._order = None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *exception):
        self.closing = True
        self.shutdown()
        self.server_close()

    def cut_at_commit(self, marker, *, committed):
        """Cut the next transaction that sends `marker`, just after or just before the server gets its commit."""
        self._order = marker.encode(), committed

    def take_order(self, transaction):
        """None to pass the commit of `transaction` on as usual. Otherwise, whether the server should get it."""
        order = self._order
        if order is None or order[0] not in transaction:
            return None
        self._order = None
        self.cuts += 1
        return order[1]


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        client, proxy, transaction = self.request, self.server, b""
        forged = next(proxy.process_ids, None)
        with suppress(OSError), socket.create_connection(proxy.target) as server:
            while not proxy.closing:
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if source is client:
                        transaction += data
                        if b"COMMIT\0" in data or b"COMMIT;" in data:
                            committed, transaction = proxy.take_order(transaction), b""
                            if committed:
                                server.sendall(data)
                                server.recv(1)
                            if committed is not None:
                                return
                    elif forged and _KEY_DATA in data:
                        start = data.index(_KEY_DATA) + len(_KEY_DATA)
                        data, forged = data[:start] + struct.pack("!i", forged) + data[start + 4 :], None
                    (server if source is client else client).sendall(data)
