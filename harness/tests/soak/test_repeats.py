"""The same again and again, and for long."""

import os

import pytest
from expected import assert_as_recorded, lacking, outcomes
from guests.test_audit import DEVICES, MAX_CAUSES, audit_of
from guests.test_kernel_versions import newest
from helpers import as_options, busy_host, debian_arm64, debian_kernel
from slow.debian_series import on
from slow.test_further import shipped
from slow.test_streams import NICS
from stack import attacked, stack

from dmagate import Flow
from dmagate.cli.common import prepare
from dmagate.machine import tables


@pytest.mark.parametrize("device", DEVICES)
def test_debians_kernel_passes_against_its_own_baseline_ten_times_in_ten(dmagate, reference, device):
    shipped(dmagate, device, "--out", "first").exits(0)
    for _ in range(10):
        found = audit_of(shipped(dmagate, device, "--baseline", "first/audit.json").exits(0))
        assert 0 < len(found["causes"]) <= MAX_CAUSES


def test_stop_points_are_reached_ten_times_in_a_row(dmagate, reference):
    for _ in range(10):
        ran = dmagate("run -p strict", *on("newest"))
        assert lacking(ran) == {}
        assert_as_recorded(ran)


def test_a_driver_that_still_polls_does_not_take_a_frame_before_the_stop():
    """Each control follows a packet that has just been forwarded. Without a wait, about one in 1400 comes too late."""
    with attacked(prepare(newest()).spec("off", "e1000e", "none")) as guest:
        router = guest.net.router(Flow("tcp", 6, 40))
        assert all(router.aim_control().seen for _ in range(5000))


RULES = "sweep. or reach."


@pytest.mark.parametrize("kernel", ["reference", "debian"])
def test_twenty_seeds_agree_also_on_a_busy_host(dmagate, reference, kernel):
    parts = as_options(*debian_kernel("6.12")) if kernel == "debian" else []
    agree_also_on_a_busy_host(lambda seed: dmagate("run -k", RULES, "--seed", seed, *parts))


@pytest.mark.parametrize("device", tables.DEVICES)
@pytest.mark.parametrize("series", [None, "6.12", "newest"])
def test_a_kernel_passes_against_its_own_baseline_with_three_seeds(dmagate, reference, series, device):
    words = f"run -d {device}", *(on(series) if series else ())
    dmagate(*words, "--out", "first")
    for seed in (1, 2, 3):
        dmagate(*words, "--baseline", "first/results.json", "--seed", seed).exits(0)


def agree_also_on_a_busy_host(run):
    seen = [outcomes(run(number).exits(0)) for number in range(10)]
    with busy_host():
        seen += [outcomes(run(number).exits(0)) for number in range(10, 20)]
    assert seen == seen[:1] * 20


def test_twenty_runs_agree_also_on_a_busy_host(dmagate, reference):
    words = "run -d e1000e,virtio-net -p off,deferred,strict,untrusted -k", "rewrite or neighbour"
    agree_also_on_a_busy_host(lambda _: dmagate(*words))


@pytest.mark.parametrize("mtu", [1500, 9000])
@pytest.mark.parametrize("device", NICS)
def test_a_gigabyte_each_way(reference, device, mtu):
    with stack(reference, "damn", device, mtu) as net:
        net.stream("in", 1024)
        net.stream("out", 1024)


def test_arm64_takes_at_most_twice_as_long_as_x86(dmagate):
    """In CPU time, which a busy host changes least. A first short run builds all that the kernel needs."""

    def seconds(parts):
        dmagate("run -p deferred -d nvme -k window.read", *as_options(*parts)).exits(0)
        before = sum(os.times()[2:4])
        dmagate("run -p off,deferred,strict,as-shipped", *as_options(*parts)).exits(0)
        return sum(os.times()[2:4]) - before

    assert seconds(debian_arm64()) <= 2 * seconds(debian_kernel("6.12"))
