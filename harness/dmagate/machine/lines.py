"""A socket on which each message is a line of JSON."""

import json

from dmagate.machine.channels import Channel


class Lines(Channel):
    def send(self, **message: object) -> None:
        self.write(f"{json.dumps(message)}\n".encode())

    def receive(self, failure: str, limit: float) -> bytes:
        return self.expect(lambda: self.take(self.buffer.find(b"\n") + 1) or None, failure, limit)
