"""Bad luck with the guest's clock or the debugger hides no window."""

import itertools

from dmagate.guest.cpus import sleeping
from dmagate.guest.memory import KernelMemory, find
from dmagate.guest.stops import MARKER, Stops
from dmagate.machine.debugger import Debugger


def test_slow_emulation_does_not_close_a_window(command, reference, inject):
    """The guest works for longer than its 10 ms flush timer between the unmap and the stop."""

    def laborious(real, memory, canary):
        return real(memory, canary) + [find(memory.session.inbox, 1 << 16, bytes(1))] * 4

    inject(KernelMemory, "_filling", laborious)
    assert command("run -p deferred -d nvme -k window.read").exits(0).cell["variants"]["kernel"]["verdict"] == "exposed"


def test_a_flush_that_was_due_does_not_close_a_sweeps_window(command, reference, inject):
    """In every other batch, the guest sleeps past its flush timer before the harness looks."""
    batches = itertools.count()

    def late(real, stops, points, by, *more, **named):
        if isinstance(by, list) and by[1::2] == [MARKER, MARKER] and next(batches) % 2 == 0:
            by = [*by[:-1], sleeping(0.03), MARKER]
        return real(stops, points, by, *more, **named)

    inject(Stops, "at", late)
    cell = command("run -p deferred -d nvme -k sweep.window").exits(0).cell
    assert {each["verdict"] for each in cell["variants"].values()} == {"exposed"}
    assert next(batches) > 1


def test_a_step_that_moves_nothing_is_not_taken_for_the_next_stop(command, reference, inject):
    steps = itertools.count()
    inject(Debugger, "_ask", lambda real, gdb, text: "" if text == "s" and next(steps) % 2 == 0 else real(gdb, text))
    cell = command("run -p deferred -d nvme -k sweep.window").exits(0).cell
    assert {each["verdict"] for each in cell["variants"].values()} == {"exposed"}
    assert next(steps) > 1
