"""The failures that dmagate expects. Anything else is a crash."""


class UsageError(Exception):
    """The command or one of its inputs is wrong."""


class SetupError(Exception):
    """The host could not fetch, build or start something."""


class Inconclusive(Exception):
    """A cell cannot be judged. The message is its reason."""


class Mistimed(Inconclusive):
    """A trial missed its moment and left the guest running. It does not count, and is run again."""


class GuestLost(Inconclusive):
    """The guest or QEMU died or stopped answering."""


class BootRace(GuestLost):
    """The kernel crashed by chance while it booted, in a known race that has nothing to do with DMA."""


class NotApplicable(Exception):
    """A static fact rules a cell or a variant out. The message names it."""
