"""The series of Debian's kernels that the slow jobs run, and the options for each."""

from helpers import VALUES_ONCE, as_options, debian_kernel

SERIES = ("6.1", "6.12", "7.2", "newest")
LEAKING = ("7.2", "newest")  # they have the known bug `nvme-prp-list`, which is `unsteady`


def on(series):
    return as_options(*debian_kernel(series))


def cells(series):
    return "-k", f"({VALUES_ONCE}) and not (reach.idle and nvme)" if series in LEAKING else VALUES_ONCE
