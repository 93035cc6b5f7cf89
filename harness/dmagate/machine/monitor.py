"""A QMP connection whose failures end the cell, not the run."""

import asyncio
import logging
import socket
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any, TypeVar

from qemu.qmp import ExecuteError, Message, QMPClient, QMPError

from dmagate.errors import GuestLost, Inconclusive
from dmagate.machine.channels import Channel

logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)  # a dead QEMU is reported as the cell's reason
logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # it prints a traceback for a command that a signal cut short

T = TypeVar("T")


class _Client(QMPClient):
    """The library's own hooks indent each message for its log, which takes a third of a command's time."""

    def _cb_inbound(self, msg: Message) -> Message:
        return msg

    _cb_outbound = _cb_inbound


class Monitor:
    def __init__(self, sock: socket.socket, limit: float, peer: str = "QEMU") -> None:
        self._socket, self._limit, self._peer = sock, limit, peer
        self._loop, self._qmp = asyncio.new_event_loop(), _Client()
        self._lost: GuestLost | None = None

    async def _within_limit(self, work: Awaitable[T]) -> T:
        async with asyncio.timeout(self._limit):
            return await work

    def _run(self, work: Awaitable[T]) -> T:
        return self._loop.run_until_complete(self._within_limit(work))

    def drain_meanwhile(self, channel: Channel) -> None:
        """Keep reading this channel while a command waits for its answer."""

        def readable() -> None:
            if channel.closed:
                self._loop.remove_reader(channel.socket)
                return
            try:
                channel.board.receive(channel.socket)
            except GuestLost as error:  # asyncio would only log it, and read on
                self._loop.remove_reader(channel.socket)
                self._lost = error

        self._loop.add_reader(channel.socket, readable)

    def connect(self) -> None:
        try:
            self._run(self._qmp.connect(self._socket))
        except (QMPError, OSError) as error:
            raise GuestLost(f"{self._peer} did not start") from error

    def command(self, name: str, /, **arguments: object) -> Any:
        try:
            return self._run(self._qmp.execute(name, arguments))
        except ExecuteError as error:
            raise Inconclusive(f"{self._peer} refused {name}: {error}") from error
        except (QMPError, OSError, EOFError) as error:
            raise GuestLost(f"{self._peer} exited or did not answer {name}") from error
        finally:
            self._qmp.events.clear()
            if self._lost:
                raise self._lost

    def close(self) -> None:
        with suppress(QMPError, OSError, EOFError, RuntimeError):
            self._run(self._qmp.disconnect())
            self._loop.close()
