"""Messages between the coordinator and a child, over a socket pair."""

import pickle
import socket
import struct
from typing import Any

Message = tuple[Any, ...]  # A verb, then its arguments. Users' values travel as stored text.

# An Outcome or a Branch as a plain tuple. There is one for each job, and named tuples are slow to pickle.
Packed = tuple[Any, ...]

_HEADER = struct.Struct("!Q")
_CHUNK = 256 * 1024


class Channel:
    """On a non-blocking socket, what cannot be sent now is kept: a frozen child must not block its parent."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._incoming = bytearray()
        self._outgoing = bytearray()

    @property
    def backlog(self) -> bool:
        return bool(self._outgoing)

    def send(self, *messages: Message) -> None:
        data = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
        self._outgoing += _HEADER.pack(len(data))
        self._outgoing += data
        self.flush()

    def flush(self) -> None:
        try:
            while self._outgoing:
                del self._outgoing[: self.socket.send(self._outgoing)]
        except BlockingIOError:
            pass
        except OSError:
            self._outgoing.clear()  # The other end is gone, which `receive` reports.

    def has_unread(self) -> bool:
        try:
            return bool(self.socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    def receive(self) -> list[Message] | None:
        """The messages completed by what can be read now, or None once the other end is gone."""
        try:
            data = self.socket.recv(_CHUNK)
        except BlockingIOError:
            return []
        except OSError:
            return None
        if not data:
            return None
        self._incoming += data
        messages: list[Message] = []
        while len(self._incoming) >= _HEADER.size:
            end = _HEADER.size + _HEADER.unpack_from(self._incoming)[0]
            if len(self._incoming) < end:
                break
            messages += pickle.loads(self._incoming[_HEADER.size : end])
            del self._incoming[:end]
        return messages
