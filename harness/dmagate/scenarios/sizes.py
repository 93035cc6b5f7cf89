"""Runs a firewall scenario at generated sizes, since drivers and defences treat packets by their length."""

from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

from dmagate.errors import Mistimed
from dmagate.guest.effect import Effect
from dmagate.scenarios.guest import Guest
from dmagate.traffic.flows import Flow

MANY_SIZES = Flow()
# Of payload. The frame, or what is left of it after a head of 64 to 256 bytes, passes 128, 256, 512 or 1024 at these.
SIZE_CLASSES = (48, 87, 215, 257, 343, 471, 983, 1401)


def at_many_sizes(guest: Guest, flow: Flow, trial: Callable[[Flow], Effect]) -> Effect:
    """One trial of a firewall scenario. With `MANY_SIZES` for its flow, a packet of each class of size in turn."""
    if flow is not MANY_SIZES:
        return trial(flow)
    journal = guest.device.journal
    for shortest, end in list(pairwise(SIZE_CLASSES))[journal.parts_done :]:
        size, attempts = guest.random.randrange(shortest, end), journal.attempts
        journal.next_packet()
        if trial(replace(flow, size=size)).seen:
            return Effect(True, f"with {size} bytes of payload")
        if journal.attempts == attempts:
            raise Mistimed(f"the device made no attempt on a packet of {size} bytes")
        journal.parts_done += 1
    return Effect(False)
