"""Debian's unmodified kernels, from the oldest that is refused to the newest."""

from helpers import as_options, debian_kernel

from dmagate.guest import symbols
from dmagate.kernels import kernel
from dmagate.machine.tables import ALL_MODULES


def newest():
    return debian_kernel("newest", headers=True)


def test_the_newest_keeps_virtio_nets_pages_mapped(command, reference):
    words = "run -p strict -d virtio-net --repeat 2 -k", "firewall.rewrite or pool.handle or subpage.shinfo"
    ran = command(*words, *as_options(*newest())).exits(1)
    assert list(ran.verdicts.values()) == ["exposed"] * 3
    assert "The driver keeps its receive pages mapped" in ran.stdout
    assert list(ran.results["sources"]) == ["qemu"]
    command("compare", ran.out, ran.out).exits(0)


def test_the_newest_without_its_headers(command, reference):
    opened = kernel.from_parts(newest(), ALL_MODULES)
    assert opened.layouts["sk_buff"]["data"] == opened.layouts["sk_buff"]["head"] + 8
    image, _, config, *_ = newest()
    words = "run -p deferred -d nvme -k", "pool.handle", *as_options(image, config, opened.modules)
    variants = command(*words).exits(3).cell["variants"]
    assert variants["prp-pool"]["verdict"] == "exposed"
    assert "no headers" in variants["canary-pool"]["reason"]


def test_a_later_function_stands_in_for_a_stop_point(command, reference, inject):
    hidden = set()

    def is_entry(real, label):
        if label in ("vring_interrupt", "ip_output", "ip6_output"):
            hidden.add(label)
        return real(label) and label not in hidden

    inject(symbols, "is_entry", is_entry)
    ran = command("run -p off -d virtio-net --repeat 2 -k", "rights.transmit or firewall.forward").exits(0)
    assert list(ran.verdicts.values()) == ["exposed"] * 2
    assert len(hidden) == 3
