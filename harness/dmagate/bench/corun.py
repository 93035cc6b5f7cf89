"""Figure 2 of the DAMN paper: breadth-first searches on one CPU, and TCP both ways on the other."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dmagate.bench import network, offload
from dmagate.bench.pair import Pair
from dmagate.bench.relay import STEP, await_quiet
from dmagate.errors import Inconclusive
from dmagate.host import cache, commands
from dmagate.machine.agent import Sys
from dmagate.machine.tables import OFF

PROGRAM = "graph-search"
SOURCE = Path(__file__).with_name(f"{PROGRAM}.c")
CPU, LOG = 1, "/tmp/searches"
VERTICES, TURNS = 1 << 15, 64  # as in the program: a search takes this many turns
SAMPLE = TURNS * 2 * offload.SEGMENT  # a full segment each way in each turn


def files() -> dict[str, Path]:
    def make(folder: Path) -> None:
        flags = ["-static", "-s", "-O2", "-Wall", "-Wextra", "-Werror"]
        commands.output([commands.tool("gcc"), *flags, "-o", folder / PROGRAM, SOURCE])

    return {f"bin/{PROGRAM}": cache.entry("programs", f"{PROGRAM}-{cache.key(SOURCE)}", make) / PROGRAM}


@contextmanager
def _searching(pair: Pair, pid: int) -> Iterator[None]:
    agent = pair.guest.agent
    agent.write_file(LOG, "")
    with pair.meter.setting_aside(CPU):
        agent.call(Sys.KILL, pid, signal.SIGCONT)
        yield
        agent.call(Sys.KILL, pid, signal.SIGSTOP)
    reached = [int(word) for word in (agent.read_file(LOG) or "").split()]
    if not reached or min(reached) < VERTICES // 2:
        raise Inconclusive("the search did not cover its graph")


def search(pair: Pair) -> None:
    machine, agent = pair.guest.machine, pair.guest.agent

    def step() -> None:
        machine.monitor.command("clock-step", nanoseconds=STEP)
        await_quiet(machine)

    offload.prepare(pair, 2)
    started = f"""
        taskset {1 << CPU} {PROGRAM} </dev/null >>{LOG} 2>/dev/null &
        until grep -q '^State:.T' /proc/$!/status; do kill -0 $!; sleep 0.2; done; echo $!"""
    pid = int(agent.shell(started, limit=machine.spec.limits.boot))
    with pair.streams(["rx", "tx"]):
        pair.warm_up(network.WARM_UP)
        with _searching(pair, pid):
            pair.meter.measure("corun", pair.turn, SAMPLE)
    if machine.spec.protection.name == OFF:
        with _searching(pair, pid):
            pair.meter.measure_search("corun.alone", step, TURNS)
    agent.call(Sys.KILL, pid, signal.SIGKILL)
