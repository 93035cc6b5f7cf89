"""The checks of rules, on kernels with a planted regression. `make mutants` runs all of those."""

import shlex

import pytest
from helpers import as_options
from stack import attacked

from dmagate import Inconclusive, NvmeDisk, Reach
from dmagate.rules.bulk import PARTS
from mutants import regressions


def run(command, parts, name, *words):
    [regression] = [each for each in regressions.load() if each.name == name]
    return command("run", *as_options(*parts), *regression.options, "--append", f"mutant={name}", *words)


def test_a_failure_names_its_weakness_and_smallest_case_and_repeats(command, planted):
    ran = run(command, planted.parts, "tiny-source-is-writable", "-k", "sweep.rights").exits(1)
    first_lines = ran.stdout.splitlines()[:8]
    assert first_lines[0] == "sweep.rights.deferred.virtio-net.intel fails (weakness: rights)"
    assert any("dma_map_single(1 byte at offset 0, DMA_TO_DEVICE)" in line for line in first_lines)
    assert "iommu_dma_map_page" in ran.stdout.partition("mapped by:")[2]
    again = command(*shlex.split(ran.cell["evidence"]["command"])[1:]).exits(1)
    again.out /= "repeat"
    assert again.cell["evidence"]["detail"].partition(";")[0] == ran.cell["evidence"]["detail"].partition(";")[0]


@pytest.mark.parametrize(
    ("name", "scenario"),
    [("sg-always-writable", "sweep.rights"), ("e1000e-sent-head-stays", "reach.idle")],
)
def test_real_io_shows_a_breach_without_the_module(command, planted, name, scenario):
    assert run(command, planted.parts[:1], name, "-k", scenario).exits(1).cell["verdict"] == "exposed"


@pytest.mark.parametrize(
    ("name", "scenario", "variant"),
    [
        ("resource-is-writable", "sweep.rights", "resource"),
        ("nvme-one-long-segment-writable", "sweep.rights", "real-io"),
        ("virtio-net-length-omits-header", "ring.length", "one-too-many"),
    ],
)
def test_a_rare_shape_is_tried(command, planted, name, scenario, variant):
    variants = run(command, planted.parts, name, "-k", scenario).cell["variants"]
    assert [key for key, each in variants.items() if each["verdict"] == "exposed"] == [variant]


@pytest.mark.parametrize("protection", ["deferred", "untrusted"])
def test_a_map_fails_at_the_part_that_is_meant(reference, protection):
    """If maps failed too early, the packets that have just enough addresses would not be sent either."""
    with attacked(reference.spec(protection, "e1000e", "intel")) as guest:
        for _ in range(2):  # Linux remembers that it has run out
            mark = guest.driver.device.mark()
            guest.bulk.failed_maps(guest.module_lender)
            sent = [each.span.length for each in guest.driver.device.accesses(mark) if not each.write]
            assert sent.count(256) == sum(parts - 1 for parts in PARTS)


def test_a_failed_map_that_is_unwound_from_the_wrong_place(command, planted):
    """The driver then reads past its table. With a heap of zeros there, it leaks only near the start of its ring."""
    zeros = "--append", "init_on_alloc=1 init_on_free=1"
    ran = run(command, planted.parts, "virtio-failed-indirect-stays", "-k", "reach.idle", *zeros)
    assert "left mapped" in ran.exits(1).cell["evidence"]["detail"]


def test_a_window_that_never_closes_on_one_cpu(command, planted):
    variants = run(command, planted.parts, "flush-timer-on-cpu0-only", "-k", "reach.flush").exits(1).cell["variants"]
    assert (variants["cpu0"]["verdict"], variants["cpu1"]["verdict"]) == ("blocked", "exposed")


def test_a_broken_driver_hides_no_breach_and_blocks_nothing(command, planted, inject):
    def broken(*_):
        raise Inconclusive("the disk does not work")

    inject(NvmeDisk, "start", broken)
    ran = run(command, planted.parts, "sg-never-unmapped", "-k", "sweep.unmapped or sweep.rights").exits(1)
    assert list(ran.verdicts.values()) == ["exposed", "inconclusive"]


def test_a_search_that_finds_nothing_at_all_is_inconclusive(command, reference, inject):
    inject(Reach, "holding", lambda *_, **__: [])
    assert "its own loan" in command("run -p strict -d nvme -k sweep.stale").exits(3).cell["reason"]
