"""Waits on one of a machine's sockets while draining all the others, so that QEMU never blocks."""

import select
import socket
import time
from collections.abc import Callable
from typing import TypeVar

from dmagate.errors import GuestLost

MAX_BACKLOG = 64 << 20

T = TypeVar("T")


class Switchboard:
    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._channels: dict[socket.socket, Channel] = {}

    def add(self, channel: "Channel") -> None:
        self._channels[channel.socket] = channel

    def receive(self, sock: socket.socket) -> None:
        """From a socket that is ready."""
        try:
            data = sock.recv(1 << 16)
        except ConnectionError:
            data = b""
        if data:
            self._channels[sock].feed(data)
        else:
            self._channels.pop(sock).closed = True

    def drain(self, timeout: float = 0) -> bool:
        ready = select.select(self._channels, [], [], timeout)[0]
        for sock in ready:
            self.receive(sock)
        return bool(ready)

    def wait(self, channel: "Channel", take: Callable[[], T | None], timeout: float) -> T | None:
        deadline = time.monotonic() + timeout
        while (taken := take()) is None:
            if channel.closed:
                raise GuestLost("QEMU exited")
            if (left := deadline - time.monotonic()) <= 0:
                break
            self.drain(left)
        return taken


class Channel:
    def __init__(self, board: Switchboard, sock: socket.socket) -> None:
        self.board, self.socket = board, sock
        self.buffer = bytearray()
        self.closed = False
        sock.settimeout(board.limit)
        board.add(self)

    def feed(self, data: bytes) -> None:
        self.buffer += data
        if len(self.buffer) > MAX_BACKLOG:
            raise GuestLost("the guest floods the harness")

    def write(self, data: bytes) -> None:
        try:
            self.socket.sendall(data)
        except OSError as error:
            raise GuestLost("QEMU exited or stopped reading") from error

    def take(self, count: int) -> bytes | None:
        if len(self.buffer) < count:
            return None
        data = bytes(self.buffer[:count])
        del self.buffer[:count]
        return data

    def expect(self, take: Callable[[], T | None], failure: str, limit: float | None = None) -> T:
        limit = limit or self.board.limit
        taken = self.board.wait(self, take, limit)
        if taken is None:
            raise GuestLost(f"{failure} within {limit:g} s")
        return taken
