"""Skipping a real guest's sleeps. A slow host can only put the guest's clock less far ahead of its own."""

import struct
import time

import pytest
from stack import booted

from dmagate import Call, Mistimed, NotApplicable, Out, Session
from dmagate.guest.cpus import sleeping
from dmagate.guest.stops import MARKER, MARKER_POINTS
from dmagate.machine.clock import sleeps_skipped

CLOCK_GETTIME = 228
NOW = Call(CLOCK_GETTIME, time.CLOCK_MONOTONIC, Out(16))
MOST, DRIFT = 0.2, 0.02  # seconds


@pytest.fixture(scope="module")
def session(reference):
    """The HPET's rate is known, where a busy host can spoil the guest's measurement of the TSC's."""
    with booted(reference.spec("off", "nvme", "none", "clocksource=hpet")) as machine:
        assert machine.agent.read_file("/sys/devices/system/clocksource/clocksource0/current_clocksource") == "hpet"
        (session := Session(machine)).stops.entries(MARKER_POINTS)
        yield session


def between(replies):
    times = (struct.unpack("<2q", reply.buffers[0]) for reply in replies if reply.buffers)
    first, last = (seconds + nanoseconds / 1e9 for seconds, nanoseconds in times)
    return last - first


def ahead(session, seconds):
    """How much more time passes for a sleeping guest than for the host."""
    started = time.monotonic()
    return between(session.agent.run(NOW, sleeping(seconds), NOW)) - (time.monotonic() - started)


def test_no_more_is_skipped_than_the_limit(session):
    with sleeps_skipped(session.machine, int(MOST * 1e9)):
        assert ahead(session, 2 * MOST) < MOST + DRIFT


def test_sleeps_are_skipped_until_the_end(session):
    with sleeps_skipped(session.machine):
        assert ahead(session, 0.9) > DRIFT
    with sleeps_skipped(session.machine):
        pass
    assert ahead(session, MOST) < DRIFT


@pytest.mark.parametrize("error", [Mistimed, NotApplicable])
def test_an_error_that_the_guest_survives_ends_the_skipping(session, error):
    with pytest.raises(error), sleeps_skipped(session.machine):
        raise error
    assert ahead(session, MOST) < DRIFT


def test_nothing_is_skipped_after_a_stop_point(session):
    with sleeps_skipped(session.machine, 2**32 - 1):
        with session.stopped():
            pass
        assert ahead(session, MOST) < DRIFT


def test_a_skipping_guest_wakes_on_time(session):
    """On the way to a stop point, a slow host hardly adds to the guest's time."""
    calls = [NOW, *[sleeping(0.001)] * 50, NOW, MARKER]
    with sleeps_skipped(session.machine), session.stops.at(MARKER_POINTS, by=lambda: session.agent.submit(calls)):
        pass
    assert 0.05 <= between(session.agent.collect(calls)) < 0.15
