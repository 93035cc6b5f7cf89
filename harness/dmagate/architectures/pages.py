"""The size of the guest's pages, which is also the unit in which its IOMMU maps.

A process works on one kernel at a time, so this is not handed to every span and loan. Only `Worker` sets it.
"""

SMALLEST = 4096  # of any guest

_size = SMALLEST


def page_size() -> int:
    return _size


def use(size: int) -> None:
    global _size
    _size = size


def told_to_qemu() -> dict[str, int]:
    """The optional argument of the observer's commands."""
    return {} if _size == SMALLEST else {"page-size": _size}
