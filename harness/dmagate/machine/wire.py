"""A NIC's only connection: Ethernet frames on a Unix socket, each after its length."""

import socket
from collections import deque
from collections.abc import Callable

from dmagate.machine.channels import Channel, Switchboard


class Wire(Channel):
    def __init__(self, board: Switchboard, sock: socket.socket, capture: deque[bytes]) -> None:
        super().__init__(board, sock)
        self._capture = capture
        self.answer: Callable[[bytes], bytes | None] | None = None  # if set, it gets each frame as it comes

    def feed(self, data: bytes) -> None:
        super().feed(data)
        while self.answer and (frame := self.next_frame()) is not None:
            if reply := self.answer(frame):
                self.send(reply)

    def send(self, *frames: bytes) -> None:
        self._capture.extend(frames)
        self.write(b"".join(len(frame).to_bytes(4, "big") + frame for frame in frames))

    def next_frame(self) -> bytes | None:
        framed = self.take(4 + int.from_bytes(self.buffer[:4], "big"))
        if framed is None:
            return None
        self._capture.append(framed[4:])
        return framed[4:]

    def discard(self) -> None:
        self.board.drain()
        while self.next_frame() is not None:
            pass
