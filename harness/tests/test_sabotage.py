"""Whatever is broken, the gate must not pass."""

import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import Dmagate, slow
from stack import booted

from dmagate.errors import GuestLost
from dmagate.guest.stops import Stops
from dmagate.host import paths
from dmagate.machine.spec import Limits
from dmagate.machine.vm import Machine

ONE_CELL = "run -j1 --timeout 4 -p strict -d virtio-net -k firewall.rewrite"
SABOTAGE = {
    "the adversary's write is disabled": (
        "from dmagate import Adversary; Adversary._write = lambda *_: True",
        "write to its own buffer had no effect",
    ),
    "the adversary's read is disabled": (
        "from dmagate import Adversary; Adversary.read = lambda *_: b''",
        "cannot read a buffer",
    ),
    "the firewall rule is missing": (
        "import dmagate.traffic.network as n; n.DROP_FORBIDDEN = 'counter'",
        "let forbidden traffic through",
    ),
    "virtio bypasses the IOMMU": (
        "from dmagate.machine.tables import DEVICES as D; d = D['virtio-net']\n"
        "D['virtio-net'] = d.model_copy(update={'qemu': [a.replace('platform=on', 'platform=off') for a in d.qemu]})",
        "controls before the trials failed",
    ),
    "a stop point is never hit": (
        "import dmagate.traffic.endpoints as e; e.STOP_POINTS['udp', 4] = ('tcp_v6_rcv',)",
        "tcp_v6_rcv was not reached",
    ),
    "a stop point does not exist": (
        "import dmagate.traffic.endpoints as e; e.STOP_POINTS['udp', 4] = ('no_such_function',)",
        "no stop point no_such_function",
    ),
    "the IOTLB overflows": (
        "from dmagate.machine.tables import IOMMUS as I; i = I['intel']\n"
        "I['intel'] = i.model_copy(update={'qemu': [a.replace('65536', '2') for a in i.qemu]})",
        "IOTLB overflowed",
    ),
}


@pytest.fixture(scope="module", autouse=True)
def witness_is_cached(reference, tmp_path_factory):
    """The hard case: an earlier, sound run has already vouched for the scenario."""
    assert Dmagate(tmp_path_factory.mktemp("sound"))(ONE_CELL).exits(0).cell["verdict"] == "blocked"


@pytest.mark.parametrize("name", SABOTAGE)
def test_sabotage_is_inconclusive(dmagate, name):
    sabotage, reason = SABOTAGE[name]
    cell = dmagate(ONE_CELL, sabotage=sabotage).exits(3).cell
    assert cell["verdict"] == "inconclusive"
    assert reason in cell["reason"]


def test_passthrough_under_strict_fails(dmagate):
    cell = dmagate(ONE_CELL, "--append", "iommu.passthrough=1").exits(1).cell
    assert "strict is not in force" in cell["reason"]


@pytest.mark.parametrize(
    "arguments",
    ["-p strict -k pool.handle --append iommu.passthrough=1", "-p deferred -k window.read --append iommu.strict=1"],
)
def test_another_protection_than_the_one_asked_for_never_passes(dmagate, arguments):
    assert "not in force" in dmagate(f"run -d nvme {arguments}").exits(3).stdout


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("device.read(Span(0, 1))\nreturn Effect(False)", "no witness"),
        ("return Effect(False)", "made no attempt"),
        ("device.read(Span(0, 1))", "must return an Effect"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_scenario_without_teeth_is_not_blocked(dmagate, body, reason):
    ran = dmagate("run -p strict -d nvme -k my. --attacks", dmagate.attacks("my_own", body))
    assert reason in ran.exits(3).cell["reason"]


@pytest.mark.parametrize(
    ("body", "reason", "last_words"),
    [
        ("guest.agent.call(Sys.EXIT_GROUP, 7)", "QEMU exited", "Kernel panic"),
        ("guest.agent.shell('echo \"<2>going quiet\" >/dev/kmsg; sleep 1000')", "within 3 s", "going quiet"),
        ("guest.machine.process.kill()\nguest.settle()", "QEMU exited", "exit status was -9"),
        (f"guest.machine.process.send_signal({int(signal.SIGSTOP)})\ndevice.mark()", "did not answer", "Linux version"),
        ("guest.agent.shell('yes flood >/dev/ttyS0')", "within 3 s", "flood"),
    ],
    ids=["panic", "hang", "killed", "frozen", "flood"],
)
def test_a_lost_guest_is_inconclusive_with_its_last_lines(dmagate, body, reason, last_words):
    ran = dmagate("run --timeout 3 -p strict -d nvme -k my. --attacks", dmagate.attacks("my_own", body)).exits(3)
    assert reason in ran.cell["reason"]
    assert last_words in ran.stdout


def test_a_rule_shows_the_guest_that_died_and_not_the_next(dmagate):
    sabotage = """from dmagate import NicBulk, Sys
def die(bulk):
    bulk.driver.session.agent.shell("echo '<2>BUG: planted' >/dev/kmsg")
    bulk.driver.session.agent.call(Sys.EXIT_GROUP, 7)
NicBulk.errors = die"""
    ran = dmagate("run -j1 -p strict -d virtio-net -k reach.idle", sabotage=sabotage).exits(3)
    assert "after the kernel had reported: BUG: planted" in ran.cell["reason"]
    assert "Kernel panic" in "".join(ran.cell["evidence"]["console"])


def test_each_rule_shows_the_guest_whose_driver_failed_its_controls(dmagate):
    sabotage = """from dmagate import Guest, Inconclusive
def fail(guest):
    guest.agent.shell("echo '<2>the first guest' >/dev/kmsg")
    raise Inconclusive("planted")
Guest.check = fail"""
    ran = dmagate("run -j1 -p strict -d nvme -k", "sweep.boundary or sweep.rights", sabotage=sabotage).exits(3)
    assert ["the first guest" in "".join(cell["evidence"]["console"]) for cell in ran.cells.values()] == [True] * 2


def test_a_guest_that_does_not_boot(dmagate):
    ran = dmagate("run -p strict -d nvme -k window --append rdinit=/none").exits(3)
    assert "Kernel panic" in ran.stdout
    assert set(ran.verdicts.values()) == {"inconclusive"}
    assert all("panicked while it booted: VFS: Unable to mount" in cell["reason"] for cell in ran.cells.values())


@pytest.mark.parametrize(("accel", "blamed"), [("tcg", True), ("kvm", False)])
def test_silence_is_blamed_on_the_kernels_console_only_under_tcg(reference, accel, blamed):
    """The guest is never resumed. Where the host has no KVM, QEMU takes the second accelerator."""
    spec = reference.spec("off", "nvme", "none")
    with Machine(replace(spec, accel=accel, qemu_arguments=("-accel", "tcg"), limits=Limits(boot=0.2))) as machine:
        machine.monitor.connect()
        with pytest.raises(GuestLost, match="nothing on the console") as lost:
            machine.await_boot()
    assert ("CONFIG_SERIAL_8250_CONSOLE" in str(lost.value)) == blamed


@pytest.fixture(scope="module")
def entries(reference):
    with booted(reference.spec("off", "nvme", "none")) as machine:
        return {name: Stops(machine).entries([name]) for name in ("mp_irqdomain_alloc", "clockevents_register_device")}


@pytest.mark.parametrize(
    ("function", "argument", "crashes", "code"),
    [("mp_irqdomain_alloc", 3, 1, 0), slow("mp_irqdomain_alloc", 3, 2, 3), ("clockevents_register_device", 0, 1, 3)],
)
def test_only_linuxs_race_with_its_timer_earns_a_second_boot(dmagate, entries, function, argument, crashes, code):
    """A pointer that the function is given becomes 1, so the kernel really crashes in it."""
    sabotage = f"""
from dmagate.machine.vm import Machine
await_boot, start, left = Machine.await_boot, Machine.start, [{entries[function]}] * {crashes}
def started(self):
    self.debugger.set_breakpoints(left[0] if left else (), on=True)
    start(self)
def crashing(self):
    if doomed := bool(left):
        self.debugger.wait_for_halt("not called")
        self.debugger.set_breakpoints(left.pop(), on=False)
        self.debugger._ask("P%x=01" % self.spec.architecture.argument_registers[{argument}] + "00" * 7)
        self.debugger.resume()
    await_boot(self)
    assert not doomed
Machine.start, Machine.await_boot = started, crashing"""
    ran = dmagate("run -j1 -p deferred -d nvme -k window.read", sabotage=sabotage).exits(code)
    assert ran.cell["verdict"] == ("inconclusive" if code else "exposed")
    assert (f"RIP: 0010:{function}+" in ran.stdout) == bool(code)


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


@pytest.mark.parametrize(
    ("number", "jobs", "whole_group"),
    [(signal.SIGINT, 2, True), (signal.SIGTERM, 2, False), slow(signal.SIGTERM, 1, False), (signal.SIGKILL, 2, False)],
)
def test_a_signal_leaves_partial_results_and_no_qemu(dmagate, tmp_path, number, jobs, whole_group):
    process = dmagate.start(f"run -p off,strict -d e1000e -j{jobs}", start_new_session=True)
    # Only `off` has a verdict without a witness, and its first cell is on record once its second has evidence.
    wait_until(lambda: len(list(tmp_path.glob("dmagate-out/cells/*.off.*/repeat.sh"))) > 1)
    family = descendants(process.pid)
    assert family
    (os.killpg if whole_group else os.kill)(process.pid, number)
    ran = dmagate.finish(process).exits(-number if number == signal.SIGKILL else 128 + number)
    wait_until(lambda: not any(map(is_alive, family)))
    assert ran.results["complete"] is False
    assert "exposed" in ran.verdicts.values() or "blocked" in ran.verdicts.values()
    dmagate("report dmagate-out").exits(3)


def test_a_full_disk_during_a_run(dmagate, tmp_path):
    full = """
import errno, pathlib
write = pathlib.Path.write_bytes
def write_bytes(path, data):
    if "cells" in path.parts or b"witness" in data:
        raise OSError(errno.ENOSPC, "No space left on device")
    return write(path, data)
pathlib.Path.write_bytes = write_bytes"""
    ran = dmagate(ONE_CELL, sabotage=full).exits(3)
    assert "No space left" in ran.stderr
    assert ran.results["complete"] is False


def test_a_quiet_kernel_still_shows_its_warnings(dmagate):
    body = """
with guest.page(Owner.USER).lent(write=True) as span:
    device.write(span, b"x")
guest.agent.write_file("/dev/kmsg", "<4>WARNING: CPU: 0 PID: 1 at x.c:1\\n")
return Effect(False)"""
    ran = dmagate("run -p strict -d nvme -k my. --append quiet --attacks", dmagate.attacks("my_own", body))
    assert "the kernel reported: WARNING" in ran.exits(1).cell["reason"]


def test_losing_a_protection_that_the_baseline_has_cannot_be_judged(dmagate, reference, tmp_path):
    config = reference.kernel.image.with_name("config").read_text()
    (tmp_path / ".config").write_text(config.replace("CONFIG_DAMN=y", ""))
    words = "run -d nvme -k pool.handle.hardened --kernel .config --baseline"
    ran = dmagate(words, paths.ROOT / "results/baseline", "--kernel", reference.kernel.image)
    assert "lacks CONFIG_DAMN" in ran.exits(3).stdout
