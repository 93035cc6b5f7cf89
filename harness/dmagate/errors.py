"""The failures that dmagate expects. Anything else is a crash."""

from enum import StrEnum


class UsageError(Exception):
    """The command or one of its inputs is wrong."""


class SetupError(Exception):
    """The host could not fetch, build or start something."""


class Inconclusive(Exception):
    """A cell cannot be judged. The message is its reason."""


class Mistimed(Inconclusive):
    """A trial missed its moment and left the guest running. It does not count, and is run again."""


class Piece(StrEnum):
    """What a variant needs of the set-up, and a user can add. Results and waivers give it as `lacks`."""

    MODULE = "canary-module"
    SECOND_CPU = "second-cpu"
    SPARE = "spare-device"
    FIREWALL = "firewall"
    STRING_MATCH = "string-match"
    IPV6 = "ipv6"
    DRIVER = "driver"
    PEER = "honest-nic"
    OPTION = "kernel-option"
    PROGRAM = "program"


class Missing(Inconclusive):
    """A variant could have run, and a piece is missing. The message has the fix. The guest serves other variants."""

    def __init__(self, piece: Piece, message: str) -> None:
        super().__init__(message)
        self.piece = piece


class GuestLost(Inconclusive):
    """The guest or QEMU died or stopped answering."""


class BootRace(GuestLost):
    """The kernel crashed by chance while it booted, in a known race that has nothing to do with DMA."""


class NotApplicable(Exception):
    """What a cell or a variant tests cannot exist here, as a firewall on a disk. The message says why."""
