"""Messages between a parent process and its worker, over a socket.

Each message is an 8-byte length followed by MessagePack. Nothing is unpickled, so a message cannot run code.
"""

import os
import socket
import struct
from typing import Any

import msgspec

_LENGTH = struct.Struct("<Q")
CARD = struct.Struct("<I")  # a request to the fork server: the index of the new worker's card


class Channel:
    """One end of a connection, which sends and receives whole messages."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._reader = connection.makefile("rb")
        self._owner_pid = os.getpid()

    def send(self, message: object) -> None:
        """Send ``message``. If this process is a fork of the one that made the channel, exit instead."""
        if os.getpid() != self._owner_pid:  # a child that user code forked must not answer in the worker's place
            os._exit(0)
        body = msgspec.msgpack.encode(message)
        self.connection.sendall(_LENGTH.pack(len(body)))
        self.connection.sendall(body)

    def receive(self, decoder: "msgspec.msgpack.Decoder[Any]") -> Any:
        """Return the next message, decoded by ``decoder``. Raise ``EOFError`` if the connection ends first."""
        (size,) = _LENGTH.unpack(self._read_exactly(_LENGTH.size))
        return decoder.decode(self._read_exactly(size))

    def close(self) -> None:
        """Close this end of the connection."""
        self._reader.close()
        self.connection.close()

    def _read_exactly(self, size: int) -> bytes:
        content = self._reader.read(size)
        if len(content) < size:
            raise EOFError
        return content
