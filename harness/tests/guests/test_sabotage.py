"""Whatever is broken, the gate must not pass."""

import errno
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import Dmagate, cell, results_of
from stack import booted

from dmagate import Adversary, Effect, Owner, Sys
from dmagate.cell.work import Setup
from dmagate.errors import GuestLost
from dmagate.guest.stops import Stops
from dmagate.machine.spec import Limits
from dmagate.machine.vm import Machine
from dmagate.results import store
from dmagate.traffic import endpoints, network

ONE_CELL = "run --timeout 4 -p strict -d virtio-net -k firewall.rewrite"


@pytest.fixture(scope="module")
def witnessed(reference, tmp_path_factory):
    """The hard case: an earlier, sound run has already vouched for the scenario."""
    assert Dmagate(tmp_path_factory.mktemp("sound"))(ONE_CELL).exits(0).cell["verdict"] == "blocked"


@pytest.fixture
def why_inconclusive(command, witnessed):
    def reason():
        found = command(ONE_CELL).exits(3).cell
        assert found["verdict"] == "inconclusive"
        return found["reason"]

    return reason


@pytest.mark.parametrize(
    ("method", "answer", "reason"),
    [("_write", True, "write to its own buffer had no effect"), ("read", b"", "cannot read a buffer")],
)
def test_an_adversary_that_does_nothing(why_inconclusive, inject, method, answer, reason):
    inject(Adversary, method, lambda *_: answer)
    assert reason in why_inconclusive()


def test_a_firewall_without_its_rule(why_inconclusive, monkeypatch):
    monkeypatch.setattr(network, "DROP_FORBIDDEN", "counter")
    assert "let forbidden traffic through" in why_inconclusive()


def edit_qemus_arguments(inject, part, old, new):
    def edited(real, *arguments):
        table = getattr(spec := real(*arguments), part)
        assert old in " ".join(table.qemu) or table.name == "none"
        return replace(spec, **{part: table.model_copy(update={"qemu": [a.replace(old, new) for a in table.qemu]})})

    inject(Setup, "spec", edited)


@pytest.mark.parametrize(
    ("part", "old", "new", "reason"),
    [
        ("device", "platform=on", "platform=off", "controls before the trials failed"),
        ("iommu", "65536", "2", "IOTLB overflowed"),
    ],
    ids=["virtio bypasses the IOMMU", "the IOTLB overflows"],
)
def test_a_machine_that_is_set_up_wrongly(why_inconclusive, inject, part, old, new, reason):
    edit_qemus_arguments(inject, part, old, new)
    assert reason in why_inconclusive()


@pytest.mark.parametrize(
    ("function", "reason"),
    [("tcp_v6_rcv", "tcp_v6_rcv was not reached"), ("no_such_function", "no stop point no_such_function")],
)
def test_a_wrong_stop_point(why_inconclusive, monkeypatch, function, reason):
    monkeypatch.setitem(endpoints.STOP_POINTS, ("udp", 4), (function,))
    assert reason in why_inconclusive()


def test_passthrough_under_strict_fails(command, reference):
    assert (
        "strict is not in force"
        in command(ONE_CELL, "--append", "iommu.passthrough=1", "--repeat", 1).exits(1).cell["reason"]
    )


@pytest.mark.parametrize(
    "arguments",
    ["-p strict -k pool.handle --append iommu.passthrough=1", "-p deferred -k window.read --append iommu.strict=1"],
)
def test_another_protection_than_the_one_asked_for_never_passes(command, reference, arguments):
    assert "not in force" in command(f"run -d nvme {arguments}").exits(3).stdout


def panics(guest, *_):
    guest.agent.call(Sys.EXIT_GROUP, 7)


def hangs(guest, *_):
    guest.agent.shell("echo '<2>going quiet' >/dev/kmsg; sleep 1000")


def is_killed(guest, *_):
    guest.machine.process.kill()
    guest.settle()


def is_frozen(guest, device, _):
    guest.machine.process.send_signal(signal.SIGSTOP)
    device.mark()


def floods(guest, *_):
    guest.agent.shell("yes flood >/dev/ttyS0")


@pytest.mark.parametrize(
    ("trial", "reason", "last_words"),
    [
        (panics, "QEMU exited", "Kernel panic"),
        (hangs, "within 3 s", "going quiet"),
        (is_killed, "QEMU exited", "exit status was -9"),
        (is_frozen, "did not answer", "Linux version"),
        (floods, "within 3 s", "flood"),
    ],
)
def test_a_lost_guest_is_inconclusive_with_its_last_lines(command, reference, own, trial, reason, last_words):
    ran = command("run --timeout 3 -p strict -d nvme", *own(trial)).exits(3)
    assert reason in ran.cell["reason"]
    assert last_words in ran.stdout


def test_a_guest_that_does_not_boot(command, reference):
    ran = command("run -p strict -d nvme -k window --append rdinit=/none").exits(3)
    assert "Kernel panic" in ran.stdout
    assert set(ran.verdicts.values()) == {"inconclusive"}
    assert all("panicked while it booted: VFS: Unable to mount" in cell["reason"] for cell in ran.cells.values())


def test_silence_is_blamed_on_the_kernels_console(reference):
    """The guest is never resumed."""
    with Machine(replace(reference.spec("off", "nvme", "none"), limits=Limits(boot=0.2))) as machine:
        machine.monitor.connect()
        with pytest.raises(GuestLost, match=r"nothing on the console.*CONFIG_SERIAL_8250_CONSOLE"):
            machine.await_boot()


def boots_after_crashes(command, reference, inject, function, argument, crashes):
    """A pointer that the function is given becomes 1, so the kernel really crashes in it."""
    with booted(reference.spec("off", "nvme", "none")) as machine:
        left = [Stops(machine).entries([function])] * crashes

    def start(real, machine):
        machine.debugger.set_breakpoints(left[0] if left else (), on=True)
        real(machine)

    def crash(real, machine):
        if doomed := bool(left):
            machine.debugger.wait_for_halt("not called")
            machine.debugger.set_breakpoints(left.pop(), on=False)
            machine.debugger._ask(f"P{machine.spec.architecture.argument_registers[argument]:x}=01{'00' * 7}")
            machine.debugger.resume()
        real(machine)
        assert not doomed

    inject(Machine, "start", start)
    inject(Machine, "await_boot", crash)
    ran = command("run -p deferred -d nvme -k window.read")
    assert not left
    assert (ran.code, ran.cell["verdict"], f"RIP: 0010:{function}+" in ran.stdout) in [
        (0, "exposed", False),
        (3, "inconclusive", True),
    ]
    return ran.code == 0


@pytest.mark.parametrize(
    ("function", "argument", "again"), [("mp_irqdomain_alloc", 3, True), ("clockevents_register_device", 0, False)]
)
def test_only_linuxs_race_with_its_timer_earns_a_second_boot(command, reference, inject, function, argument, again):
    assert boots_after_crashes(command, reference, inject, function, argument, 1) == again


def descendants(pid):
    tasks = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for task in tasks for child in task.read_text().split()]
    return children + [further for child in children for further in descendants(child)]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def leaves_partial_results_and_no_qemu(dmagate, command, number, jobs, *, whole_group=False):
    process = dmagate.start(f"run -p off,strict -d e1000e -j{jobs}", start_new_session=True)
    # A cell is on record once it has its files.
    wait_until(lambda: list(dmagate.folder.glob("dmagate-out/cells/*.off.*/repeat.sh")))
    family = descendants(process.pid)
    assert family
    (os.killpg if whole_group else os.kill)(process.pid, number)
    ran = dmagate.finish(process).exits(-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not any(map(is_alive, family)))
    assert ran.results["complete"] is False
    assert "exposed" in ran.verdicts.values() or "blocked" in ran.verdicts.values()
    command("report dmagate-out").exits(3)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_leaves_partial_results_and_no_qemu(dmagate, command, reference, number):
    leaves_partial_results_and_no_qemu(dmagate, command, number, 2, whole_group=number == signal.SIGINT)


def test_a_full_disk_during_a_run(command, reference, inject):
    def full(real, path, data):
        if "cells" in path.parts:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(path, data)

    inject(Path, "write_bytes", full)
    ran = command("run -p strict -d nvme -k window.read").exits(3)
    assert "No space left" in ran.stderr
    assert ran.results["complete"] is False


def test_a_quiet_kernel_still_shows_its_warnings(command, reference, own):
    def warns(guest, device, _):
        with guest.page(Owner.USER).lent(write=True) as span:
            device.write(span, b"x")
        guest.agent.write_file("/dev/kmsg", "<4>WARNING: CPU: 0 PID: 1 at x.c:1\n")
        return Effect(False)

    ran = command("run -p strict -d nvme --append quiet", *own(warns))
    assert "the kernel reported: WARNING" in ran.exits(1).cell["reason"]


def test_losing_a_protection_that_the_baseline_has_cannot_be_judged(command, reference, tmp_path):
    config = reference.kernel.image.with_name("config").read_text()
    (tmp_path / ".config").write_text(config.replace("CONFIG_DAMN=y", ""))
    store.save(results_of(cell("blocked", "hardened", "pool", "pool.handle")), tmp_path / "old")
    ran = command(
        "run -d e1000e -k pool.handle.hardened --baseline old --kernel .config --kernel", reference.kernel.image
    )
    assert "lacks CONFIG_DAMN" in ran.exits(3).stdout
