"""Misses in an IOTLB of fixed capacity, after Ellmann's slides on hardware isolation (TU Munich, 2020)."""

from collections.abc import Sequence

from dmagate.bench.network import SAMPLE, WARM_UP
from dmagate.bench.pair import Pair
from dmagate.devices.reach import reach_map
from dmagate.errors import NotApplicable
from dmagate.machine.spec import DUT, PEER, Slot

RINGS = (64, 128, 256, 512, 1024)
NEIGHBOURS = (0, 1, 2)  # streams on the second NIC
POOL_RING = 2048  # leaves DAMN with far more idle chunks than a small ring needs
FRAME = 1500


def _resize(pair: Pair, ring: int) -> None:
    if pair.link.table.model not in ("e1000e", "igb"):
        raise NotApplicable(f"{pair.link.table.name}'s ring cannot be resized")
    pair.guest.agent.shell(f"ethtool -G {DUT.id} rx {ring} || [ $? = 80 ]")  # 80: it has that size
    pair.link.await_traffic()


def misses(pair: Pair, workload: str, ring: int = 256, slots: Sequence[Slot] = (DUT,), *, rows: bool = True) -> None:
    """Without `rows`, it leaves only curves."""
    _resize(pair, ring)
    with pair.streams(["rx"] * len(slots), slots=slots):
        pair.warm_up(max(WARM_UP, ring * FRAME * 1.2))
        pair.meter.measure(f"iotlb.{workload}", pair.turn, SAMPLE / 2, only="iotlb" if rows else ())


def rings(pair: Pair, name: str) -> None:
    for ring in RINGS:
        misses(pair, f"{name}.{ring}", ring)


def reuse(pair: Pair, name: str) -> None:
    _resize(pair, POOL_RING)
    misses(pair, name, RINGS[0])


def addresses(pair: Pair, name: str) -> None:
    misses(pair, name)
    widest = max(way.address for way in reach_map(pair.guest.observer, DUT.id))
    pair.meter.note(f"iotlb.{name}", "address_bits", widest.bit_length(), "bits")


def sharing(pair: Pair) -> None:
    """One ring fits the IOTLB, and two do not. The figure is the first NIC's misses over the packets of both."""
    misses(pair, "one-device")
    for guest in (pair.guest, pair.peer):
        guest.peer.set_mtu(1500)
    pair.take_other_end(PEER)
    misses(pair, "two-devices", slots=(DUT, PEER))
    # A ring that fits 64 entries, so that each miss is the neighbour's doing
    for streams in NEIGHBOURS:
        misses(pair, f"neighbour.{streams}", RINGS[0], (DUT, *[PEER] * streams), rows=False)
