"""Tells what a false value has led to, and makes a cause of that."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from dmagate.guest import traces
from dmagate.guest.causes import MISUSES, Explainer
from dmagate.guest.symbols import Symbols
from dmagate.machine.console import first_report
from dmagate.machine.spec import Spec
from dmagate.machine.tables import Weakness
from dmagate.results.model import Breach
from dmagate.values.branch import Outcome, Stray, Value

RULE = "no value that a device reports makes the kernel crash, leave an object's bounds or misuse the DMA API"
# They read for their callers.
ACCESSORS = re.compile(
    r"_*(ioread|read[bwlq]$|(raw_)?pci(e_capability)?_(bus_|conf1_|mmcfg_|generic_config_|user_)?read|"
    r"vp_(get$|get_status|modern_get|modern_generation|generation)|virtio_cread|e1000_io_read|igb_rd32|nvme_pci_reg_read)"
)
MAX_STRIDE = 4096  # of an array's elements
SOURCES = {
    "register": "register",
    "config": "configuration space",
    "coherent": "coherent memory",
    "buffer": "buffer",
}


@dataclass(frozen=True)
class Harm:
    kind: str  # in a cause's id. Whether a wild access also crashes is luck, so both are `unsafe`
    text: str
    traces: Mapping[str, list[str]]


@dataclass(frozen=True)
class Trial:
    value: Value
    lie: int
    outcome: Outcome
    beside: tuple[Value, int] | None = None  # another value that was false too
    earlier: bool = False  # the lie was true before


class Effects:
    """What also happens with an honest device is no effect."""

    def __init__(self, spec: Spec, symbols: Symbols, honest: Outcome) -> None:
        self._spec, self._symbols, self._explainer = spec, symbols, Explainer(spec, symbols)
        self._usual_strays = {each.pc for each in honest.strays}
        self._usual_breaches = {each.id for each in self._explainer.causes(honest.breaches)}

    def _call(self, pc: int, stack: Sequence[Mapping[str, int]]) -> dict[str, object]:
        """A copy's own return address is on the stack already."""
        callers = [frame for frame in stack if frame["address"] != pc + 1]
        return {"function": pc, "inside": [], "stack": [{"address": pc + 1}, *callers]}

    def _chain(self, pc: int, stack: Sequence[Mapping[str, int]]) -> list[tuple[int, bool]]:
        return traces.chain(self._symbols, self._call(pc, stack), self._spec.architecture)

    def _trace(self, pc: int, stack: Sequence[Mapping[str, int]]) -> list[str]:
        return traces.trace(self._symbols, self._call(pc, stack), self._spec.architecture)

    def read_at(self, value: Value) -> int:
        """The code that asks for the value, and not an accessor that it calls."""
        callers = [address - 1 for address, _ in self._chain(value.pc, value.stack)]
        if value.source == "register":  # its accessors jump to each other, and leave no stale word on the stack
            callers = [value.pc, *(frame["address"] - 1 for frame in value.stack)]
        return next((each for each in callers if not ACCESSORS.match(self._symbols.name(each))), value.pc)

    def reader(self, value: Value) -> str:
        return self._symbols.name(self.read_at(value))

    def _is_an_index(self, stray: Stray, trial: Trial, others: Sequence[Trial]) -> bool:
        """A choice between two objects moves an address too, but neither in step with the value nor to a third."""
        assert stray.true_offset is not None
        stride, rest = divmod(stray.offset - stray.true_offset, trial.lie - trial.value.truth)
        alike = (each for other in others for each in other.outcome.strays if each.pc == stray.pc)
        return (not rest and 0 < stride <= MAX_STRIDE) or any(each.offset != stray.offset for each in alike)

    def _strays(self, trial: Trial, others: Sequence[Trial]) -> Iterator[Harm]:
        for stray in trial.outcome.strays:
            name, whole = self._symbols.name(stray.pc), f"an object of {stray.size} bytes"
            if stray.true_offset is not None and self._is_an_index(stray, trial, others):
                text = f"{name} uses offset {stray.offset} of {whole}"
                yield Harm("unsafe", text, {"out of bounds in": self._trace(stray.pc, stray.stack)})
            elif stray.true_offset is None and stray.pc not in self._usual_strays:
                text = f"{name} copies up to offset {stray.offset} of {whole}"
                yield Harm("unsafe", text, {"out of bounds in": self._trace(stray.pc, stray.stack)})

    def harm(self, trial: Trial, others: Sequence[Trial]) -> Harm | None:
        """`others` are the same value's trials. A guest that only hangs has come to no harm."""
        found = list(self._strays(trial, others))
        misuses = (each for each in trial.outcome.breaches if each["kind"] in MISUSES)
        found += [
            Harm("misuse", cause.title, cause.traces)
            for cause in self._explainer.causes(misuses)
            if cause.id not in self._usual_breaches
        ]
        if report := first_report(trial.outcome.console, self._spec.architecture):
            kind = "warning" if report[0].startswith("WARNING") and trial.outcome.ending != "stopped" else "unsafe"
            found.append(Harm(kind, f"the kernel reports: {report[0]}", {"the kernel's report": report}))
        return found[0] if found else None

    def cause(self, trial: Trial, harm: Harm) -> Breach:
        """A driver may check one bound and not the other, or warn and then be careful. Each is a cause of its own."""
        value, reader = trial.value, self.reader(trial.value)
        place = value.place if value.source in ("register", "config") else f"{reader}:{value.place}"
        side = "earlier" if trial.earlier else "high" if trial.lie > value.truth else "low"
        detail = (
            f"the {8 * value.size} bits at {value.place} were {value.truth:#x}, and the device reported {trial.lie:#x}"
        )
        if trial.beside:
            detail += f", with {trial.beside[1]:#x} at {trial.beside[0].place}"
        shown = {"read by": self._trace(value.pc, value.stack), **harm.traces}
        if value.owner:
            shown["lent by"] = traces.trace(self._symbols, value.owner, self._spec.architecture)
        return Breach(
            id=f"false-value:{place}:{side}:{harm.kind}".lower(),
            title=f"{reader} believes a false value in its device's {SOURCES[value.source]}, and {harm.text}",
            rule=RULE,
            weakness=Weakness.DRIVER,
            call=reader,
            function=reader,
            count=1,
            detail=detail,
            traces=shown,
        )
