"""What a scenario is."""

import inspect
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from dmagate.guest.effect import Effect
from dmagate.machine.tables import Weakness

DEFAULT_TRIALS = 10
# Kernel files and folders that many scenarios guard
DMA_LAYER = ("drivers/iommu/dma-iommu.c", "drivers/iommu/", "kernel/dma/")
RECEIVE_PATH = ("drivers/net/ethernet/intel/", "drivers/net/virtio_net.c", "net/core/damn.c")


class Need(StrEnum):
    """A static fact that a scenario or variant depends on."""

    NETWORK = "network"
    DISK = "disk"
    LENGTHS = "lengths"  # the device can forge the length of a frame
    IDS = "ids"  # the device names the buffers that it completes
    REREAD = "reread"  # the driver reads back descriptors that it wrote
    APART = "apart"  # each device has a reach of its own
    FORK = "fork"  # the device lies within QEMU, so that a fork of QEMU has it too
    MODULE = "module"
    IPV6 = "ipv6"
    STRING_MATCH = "string-match"
    OFFSET_POOL = "offset-pool"  # dmapool links its free blocks by offset, as it did before Linux 6.4


def _require_list(what: str, values: object, kind: type) -> None:
    if isinstance(values, str) or not isinstance(values, Collection) or not all(isinstance(v, kind) for v in values):
        raise TypeError(f"{what} has to be a list of {kind.__name__}, and not {values!r}")


def _needs(needs: Sequence[Need]) -> list[Need]:
    _require_list("needs", needs, str)
    return [Need(each) for each in needs]


@dataclass(frozen=True)
class Variant:
    """One way of running a scenario. Its `value` is the third argument of the scenario's function."""

    name: str
    value: Any = None
    needs: Sequence[Need] = ()
    trials: int | None = None  # if not the scenario's

    def __post_init__(self) -> None:
        object.__setattr__(self, "needs", _needs(self.needs))
        if not isinstance(self.name, str) or (self.trials or 0) < 0:
            raise ValueError("a variant has a string for its name, and no negative number of trials")


Trial = Callable[[Any, Any, Any], Effect]


@dataclass(frozen=True)
class Scenario:
    trial: Trial
    weakness: Weakness
    effect: str
    guards: Sequence[str]
    variants: Sequence[Variant]
    needs: Sequence[Need]
    trials: int
    slow: bool
    destructive: bool
    witness_append: str
    control: Trial | None = None
    chancy: bool = False
    rule: bool = False
    programs: Sequence[str] = ()
    target: str = ""
    fresh: bool = False
    # These come from the scenario's file.
    name: str = ""
    summary: str = ""
    notes: str = ""
    source_key: str = ""
    file: Path = Path()
    line: int = 0  # of its decorator

    def where(self, error: BaseException | None = None) -> str:
        """The last line of the scenario's own that an error came through, or else that of its decorator."""
        frames = traceback.extract_tb(error.__traceback__) if error else []
        own = [frame for frame in frames if Path(frame.filename).parent == self.file.parent]
        return f"{own[-1].filename}, line {own[-1].lineno}" if own else f"{self.file}, line {self.line}"

    def trials_of(self, variant: str) -> int:
        return next(each.trials for each in self.variants if each.name == variant) or self.trials


def scenario(
    *,
    weakness: Weakness,
    effect: str,
    guards: Sequence[str],
    variants: Sequence[Variant] = (Variant("default"),),
    needs: Sequence[Need] = (),
    trials: int = DEFAULT_TRIALS,
    slow: bool = False,
    destructive: bool = False,
    witness_append: str = "",
    control: Trial | None = None,
    chancy: bool = False,
    rule: bool = False,
    programs: Sequence[str] = (),
    target: str = "",
    fresh: bool = False,
) -> Callable[[Trial], Scenario]:
    """Make a scenario of a function `(guest, device, variant's value) -> Effect` that runs one trial.

    docs/writing-a-scenario.md explains the arguments.
    """
    _require_list("guards", guards, str)
    _require_list("variants", variants, Variant)
    _require_list("programs", programs, str)
    needs = _needs(needs)
    if not all(isinstance(text, str) for text in (effect, target, witness_append)):
        raise TypeError("effect, target and witness_append have to be strings")
    names = [variant.name for variant in variants]
    if not names or len(set(names)) != len(names):
        raise ValueError("a scenario needs at least one variant, and their names must differ")
    if trials < 1:
        raise ValueError("a scenario needs at least one trial")
    settings = needs, trials, slow, destructive, witness_append, control, chancy, rule, programs, target, fresh or rule
    weakness, line = Weakness(weakness), traceback.extract_stack(limit=2)[0].lineno or 0

    def make(trial: Trial) -> Scenario:
        for function in filter(None, (trial, control)):
            try:
                inspect.signature(function).bind(None, None, None)
            except TypeError as error:
                raise TypeError("a trial or control takes the guest, the device and the variant's value") from error
        return Scenario(trial, weakness, effect, guards, variants, *settings, line=line)

    return make
