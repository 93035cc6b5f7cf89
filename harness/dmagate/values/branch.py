"""The harness's end of a branch: a fork of the whole machine, in which a trial may crash the guest at no cost.

malicious-nic/qemu/qapi/branch.json has the protocol, and explains each field.
"""

import io
import re
from base64 import b64encode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Base64Bytes, BaseModel, Field

from dmagate.errors import Inconclusive
from dmagate.guest.session import Session
from dmagate.guest.symbols import Symbols
from dmagate.machine.agent import Call, Reply, Sys, replies_to
from dmagate.machine.spec import DUT
from dmagate.machine.tables import Weakness

SECOND = 10**9
MARKER = Call(Sys.TEE, -1, -1, 0, 0, may_fail=True)  # begins a step. A shell makes the stop points' own call.

_SIZE_FIRST = "kmalloc(_large)?(_node)?(_track_caller)?|kvmalloc_node|vmalloc_node_range"
_COPY = {"target": 0, "source": 1, "length": 2}
# As `BranchFunction`, by patterns for the names that they have had since Linux 6.1
FUNCTIONS: dict[str, dict[str, int]] = {
    f"_*({_SIZE_FIRST})(_noprof)?": {"allocates": 0},
    "__kmalloc_cache_noprof|kmalloc_trace": {"allocates": 2},
    "__kmalloc_cache_node_noprof|kmalloc_node_trace": {"allocates": 3},
    "krealloc(_node_align)?(_noprof)?|dma_alloc_attrs": {"allocates": 1},
    "damn_alloc_rx": {"allocates": 1},  # its buffers need no map, so no loan tells where they end
    "kfree|vfree(_atomic)?|kvfree_call_rcu": {"frees": 0},  # any address within the object will do
    "kmem_cache_free": {"frees": 1},
    "dma_free_attrs": {"frees": 2},
    "(__|__pi_)?mem(cpy|move)|_copy_(to|from)_user": _COPY,
    "(__|__pi_)?memset": {"target": 0, "length": 2},
    "_copy_to_iter|csum_partial": {"source": 0, "length": 1},
    # Chance would decide a disk's tags, and so what a false one leads to.
    **{f"get_random_u{bits}": {"returns": 0x9E37_79B9_7F4A_7C15 >> 64 - bits} for bits in (8, 16, 32, 64)},
}
MOVERS = re.compile(
    r"_*(pi_)?(mem(cpy|move|set)|rep_movs|(arch_)?copy_(to_|from_)?(user|iter)|copyout|(do_)?csum|blake2s|crc|(sized_)?str)"
)


class Value(BaseModel):
    source: Literal["register", "config", "coherent", "buffer"]
    step: int
    pause: int
    read: int
    address: int
    offset: int
    stride: int
    size: int
    truth: int
    pc: int
    stack: list[dict[str, int]]
    owner: dict[str, Any] | None = None

    @property
    def place(self) -> str:
        """The same for each entry of a ring, and in each build."""
        if self.source == "coherent":
            return f"ring+{self.offset % (self.stride or self.offset + 1):#x}"
        return f"{f'bar{self.address}' if self.source == 'register' else self.source}+{self.offset:#x}"


class Stray(BaseModel):
    pc: int
    size: int
    offset: int
    true_offset: int | None = Field(default=None, alias="true-offset")
    stack: list[dict[str, int]]


class Begun(BaseModel):
    clock: int
    work: int


class Outcome(BaseModel):
    ending: Literal["done", "alike", "idle", "busy", "stopped", "lost"]
    console: Base64Bytes
    output: Base64Bytes
    steps: list[Begun]
    values: list[Value]
    strays: list[Stray]
    breaches: list[dict[str, Any]]
    heard: bool
    parting: int | None = None
    moved: bool
    fresh: int


class _Reply(BaseModel):
    paused: int | None = None
    outcome: Outcome | None = None


@dataclass(frozen=True)
class Step:
    """Calls of the agent's, and the frames that come as they begin."""

    calls: Sequence[Call]
    frames: Sequence[bytes] = ()


@dataclass(frozen=True)
class Horizon:
    """How long a trial runs."""

    until: int
    patience: int
    work: int
    transfers: int
    compared: int


def _functions(symbols: Symbols) -> list[dict[str, int]]:
    found = {entry: roles for pattern, roles in FUNCTIONS.items() for entry in symbols.entries(pattern)}
    return [roles | {"address": entry} for entry, roles in found.items()]


def _calls(steps: Sequence[Step]) -> list[Call]:
    return [*(call for step in steps for call in (MARKER, *step.calls)), MARKER]


class Branch:
    """The guest that it was made from goes on as if nothing had happened."""

    def __init__(self, session: Session) -> None:
        machine, symbols = session.machine, session.stops.symbols
        self._lines, self._spec = machine.branch, machine.spec
        if not (markers := symbols.entries_of(f"{self._spec.architecture.system_call_prefix}tee")):
            raise Inconclusive("the guest's kallsyms has no system call tee, which marks the steps of a sweep")
        movers = [{"first": each.start, "last": each.end - 1} for each in symbols.labelled(MOVERS.match)]
        given = {"name": DUT.pci_address, "fd": machine.branch_fd, "marker": min(markers), "movers": movers}
        bounces = Weakness.SUBPAGE in self._spec.protection.claims or self._spec.protection.shares
        with session.stopped():
            machine.monitor.command("observer-branch", **given, functions=_functions(symbols), bounces=bounces)
        self._start([], keep=True)  # the agent first ends the call at which it was stopped
        self._outcome()

    def _reply(self) -> _Reply:
        line = self._lines.receive("the fork of the guest did not answer", 2 * self._spec.limits.boot)
        return _Reply.model_validate_json(line)

    def _outcome(self) -> Outcome:
        outcome = self._reply().outcome
        assert outcome
        return outcome

    def _start(self, steps: Sequence[Step], *, keep: bool = False, pauses: Sequence[int] = ()) -> None:
        calls, limit = _calls(steps), int(self._spec.limits.boot * SECOND)
        data = bytes([len(calls)]) + b"".join(call.encode(self._spec.architecture) for call in calls)
        frames = [
            {"step": number, "data": b64encode(frame).decode()}
            for number, step in enumerate(steps, 1)
            for frame in step.frames
        ]
        play = {"input": b64encode(data).decode(), "frames": frames, "keep": keep, "pauses": list(pauses)}
        self._lines.send(play=play | {"until": len(steps) + 1, "patience": limit, "work": limit})

    def play(self, steps: Sequence[Step], *, keep: bool) -> tuple[Outcome, list[Reply]]:
        """With an honest device. Unless it is kept, the next play starts from where this one did."""
        self._start(steps, keep=keep)
        outcome, calls = self._outcome(), _calls(steps)
        if outcome.ending != "done":
            said = outcome.console.decode(errors="replace").strip()[-200:]
            where = f"step {len(outcome.steps)} of the sweep's workload"
            raise Inconclusive(f"with an honest device, {where} ended as {outcome.ending}: {said}")
        replies = replies_to(calls, io.BytesIO(outcome.output).read)
        for call, reply in zip(calls, replies, strict=True):
            call.require(reply)
        return outcome, [reply for call, reply in zip(calls, replies, strict=True) if call is not MARKER]

    def attempt(self, steps: Sequence[Step]) -> Outcome:
        """Steps that may end in any way. They are not kept."""
        self._start(steps)
        return self._outcome()

    def run(self, *calls: Call) -> list[Reply]:
        return self.play([Step(calls)], keep=True)[1]

    def pausing(self, steps: Sequence[Step], pauses: Sequence[int]) -> Iterator[int]:
        """Play, and yield each of these events. Meanwhile `trial` goes on from there."""
        self._start(steps, pauses=pauses)
        for pause in pauses:
            if self._reply().paused != pause:
                raise Inconclusive("the sweep's workload did not repeat")
            yield pause
            self._lines.send()
        self._outcome()

    def trial(self, value: Value, lie: int | None, horizon: Horizon, beside: tuple[Value, int] | None) -> Outcome:
        """Without a lie, it only gives the later trials of this value something to be compared with."""
        asked = value.model_dump(include={"read", "address", "size"}) | vars(horizon)
        if beside:
            asked["beside"] = beside[0].model_dump(include={"address", "size"}) | {"lie": beside[1]}
        self._lines.send(trial=asked if lie is None else asked | {"lie": lie})
        return self._outcome()

    def close(self) -> None:
        self._lines.send()
