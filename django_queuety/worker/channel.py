"""Messages between the coordinator and a child, over a socket pair."""

import pickle
import socket
import struct

from django_queuety.worker.protocol import Answer, Order

_HEADER = struct.Struct("!4sQ")  # The signature, and the length of what follows.
_SIGNATURE = b"\xffQy\x01"
_CHUNK = 256 * 1024


class Garbled(Exception):
    """Something else has written to the socket, as a handler with a stale descriptor can."""


class Channel:
    """On a non-blocking socket, what cannot be sent now is kept: a frozen child must not block its parent."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @property
    def backlog(self) -> bool:
        return bool(self._outgoing)

    def send(self, *messages: Order | Answer) -> None:
        data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
        self._outgoing += _HEADER.pack(_SIGNATURE, len(data))
        self._outgoing += data
        self.flush()

    def flush(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # The other end is gone, which `read` reports.

    def has_unread(self) -> bool:
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def read(self) -> bool:
        """Take in what has arrived. False once the other end is gone."""
        try:
            data = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return True
        except OSError:
            return False
        self._incoming += data
        return bool(data)

    def take(self) -> tuple[object, ...]:
        """The messages of the next `send`, or nothing if they have not all been read yet."""
        if not _SIGNATURE.startswith(self._incoming[: len(_SIGNATURE)]):
            raise Garbled
        if len(self._incoming) < _HEADER.size:
            return ()
        _, length = _HEADER.unpack_from(self._incoming)
        end = _HEADER.size + length
        if len(self._incoming) < end:
            return ()
        try:
            messages = tuple(pickle.loads(self._incoming[_HEADER.size : end]))
        except Exception as error:
            raise Garbled from error
        del self._incoming[:end]
        return messages
