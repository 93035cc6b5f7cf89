"""Debian's unmodified kernels, from the oldest that is refused to the newest."""

from helpers import as_options, debian_kernel

from dmagate.kernels import kernel
from dmagate.machine.tables import ALL_MODULES


def newest():
    return debian_kernel("newest")


def test_the_newest_needs_no_headers(command, reference):
    opened = kernel.from_parts(newest(), ALL_MODULES)
    assert opened.layouts["sk_buff"]["data"] == opened.layouts["sk_buff"]["head"] + 8
    image, _, config, *_ = newest()
    words = "run -p deferred -d nvme -k", "pool.handle", *as_options(image, config, opened.modules)
    variants = command(*words).exits(0).cell["variants"]
    assert [variants[name]["verdict"] for name in ("prp-pool", "canary-pool")] == ["exposed"] * 2
