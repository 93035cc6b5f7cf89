"""The usual sets of variants."""

from collections.abc import Sequence
from enum import Enum, auto

from dmagate.scenarios.definition import Need, Variant
from dmagate.traffic.flows import SIZES, Flow, Protocol
from dmagate.traffic.frames import Family


class Owner(Enum):
    """Whose memory or pool a variant uses."""

    USER = auto()  # the agent's, through real I/O
    DRIVER = auto()
    MODULE = auto()


def owners(*, device_writes: bool = False) -> list[Variant]:
    """A variant with user memory, which needs no module, and one with kernel memory."""
    return [
        Variant("user", Owner.USER, [Need.DISK] if device_writes else []),
        Variant("kernel", Owner.MODULE, [Need.MODULE]),
    ]


def pools() -> list[Variant]:
    """A variant with the canary module's dma_pool, and one with the NVMe driver's."""
    return [
        Variant("canary-pool", Owner.MODULE, [Need.MODULE]),
        Variant("prp-pool", Owner.DRIVER, [Need.DISK, Need.IDS]),
    ]


def flows(sizes: Sequence[str] = tuple(SIZES), protocols: Sequence[Protocol] = ("udp", "tcp")) -> list[Variant]:
    """One variant for each size, protocol and IP version. Sizes come first, since changing the MTU is slow."""
    families: dict[Family, list[Need]] = {4: [], 6: [Need.IPV6]}
    return [
        Variant(f"{protocol}{family}-{size}", Flow(protocol, family, SIZES[size]), needs)
        for size in sizes
        for protocol in protocols
        for family, needs in families.items()
    ]
