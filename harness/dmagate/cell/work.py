"""What a worker needs to know to do its jobs, in a form that can be sent to another host."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast

from dmagate.architectures import pages
from dmagate.builds import qemu
from dmagate.cell.check import CheckRun
from dmagate.cell.guests import GuestCache
from dmagate.cell.plan import CellKey
from dmagate.cell.record import Record
from dmagate.cell.trials import CellRun
from dmagate.host import cache
from dmagate.kernels.kernel import Kernel
from dmagate.machine.spec import Limits, Spec
from dmagate.machine.tables import BUILT_IN, IOMMUS, Tables
from dmagate.scenarios import catalogue
from dmagate.scenarios.command import Command
from dmagate.scenarios.definition import Scenario

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Setup:
    qemu: Path
    kernel: Kernel
    initramfs: Path
    limits: Limits = field(default_factory=Limits)
    seed: int = 0
    attacks: tuple[Path, ...] = ()
    tables: Tables = BUILT_IN
    command: Command | None = None  # if there is one, each cell runs it

    def spec(self, protection: str, device: str, iommu: str, append: str = "") -> Spec:
        parts = self.tables.protections[protection], self.tables.devices[device], IOMMUS[iommu]
        return Spec(self.qemu, self.kernel, self.initramfs, *parts, append, self.limits, self.seed)

    def spec_of(self, key: CellKey, append: str = "") -> Spec:
        return self.spec(key.protection, key.device, key.iommu, append)

    def pack(self) -> dict[str, bytes]:
        """The files that another host cannot make for itself."""
        files = {"kernel": self.kernel.image, "initramfs": self.initramfs}
        files |= {f"attacks/{file.name}": file for folder in self.attacks for file in folder.glob("*.py")}
        return {name: path.read_bytes() for name, path in files.items()}

    def unpack(self, files: Mapping[str, bytes]) -> "Setup":
        """On another host: use the files from `pack`, and that host's own build of QEMU."""

        def store(folder: Path) -> None:
            (folder / "attacks").mkdir()
            for name, data in files.items():
                (folder / name).write_bytes(data)

        folder = cache.entry("received", cache.key(*files, *files.values()), store)
        return replace(
            self,
            qemu=qemu.build(self.kernel.architecture),
            kernel=replace(self.kernel, image=folder / "kernel"),
            initramfs=folder / "initramfs",
            attacks=(folder / "attacks",) if self.attacks else (),
        )


@dataclass(frozen=True)
class Workers:
    jobs: int = 1
    gateways: Sequence[str] = ()  # execnet's descriptions of workers on other hosts
    guests: GuestCache = field(default_factory=GuestCache)  # of this process, if it runs the jobs itself

    @property
    def count(self) -> int:
        return self.jobs + sum(int(each.partition("*")[0]) if each[0].isdigit() else 1 for each in self.gateways)


@dataclass
class Worker:
    """What lasts from one job to the next. A process makes one before it boots a guest."""

    setup: Setup
    guests: GuestCache = field(default_factory=GuestCache)

    def __post_init__(self) -> None:
        pages.use(self.setup.kernel.page_size)

    @cached_property
    def scenarios(self) -> dict[str, Scenario]:
        """Imported anew, since they may use PAGE as they load."""
        return {} if self.setup.command else catalogue.load(self.setup.attacks)


class Stop(Exception):
    """Raised by whoever takes a job's result, to drop the other jobs."""


class Job(Protocol[T_co]):
    """A cell of a run, or a boot of a bench or an audit."""

    @property
    def boot(self) -> str:
        """Jobs with the same value go to one worker, in their order."""

    def run(self, worker: Worker, /) -> object:
        """Returns its result in the plain types that can be sent between hosts."""

    def receive(self, sent: Any) -> T_co: ...


@dataclass(frozen=True)
class Task:
    """The job of running one cell."""

    key: CellKey
    repeat: int | None
    append: str
    counted: bool = field(default=False, compare=False)  # what it runs is coverage, as it is no witness
    last: bool = field(default=False, compare=False)  # no later cell may be left to sample its guest
    part: int = field(default=0, compare=False)  # of its boot's cells, if several workers share those

    @property
    def boot(self) -> str:
        return f"{self.key.boot}.{cache.key(self.append)}.{self.part}"

    def run(self, worker: Worker) -> object:
        key, spec = self.key, worker.setup.spec_of(self.key, self.append)
        with worker.guests.sampling(self.counted, at_the_end=self.last) as samples:
            if command := worker.setup.command:
                record = CheckRun(worker.guests, spec, command, key, self.repeat).run()
            else:
                record = CellRun(worker.guests, spec, worker.scenarios[key.scenario], key, self.repeat).run()
        return replace(record, samples=[each.model_dump_json() for each in samples]).to_wire()

    def receive(self, sent: Any) -> tuple["Task", Record]:
        return self, Record.from_wire(sent)


@dataclass(frozen=True)
class BootJob(Generic[T_co]):
    """A job that boots a guest of its own. It names this host's files, so it runs only here."""

    boot: str
    function: Callable[[], T_co]

    def run(self, _: Worker, /) -> object:
        return pickle.dumps(self.function())

    def receive(self, sent: Any) -> T_co:
        return cast(T_co, pickle.loads(sent))


@dataclass(frozen=True)
class Work:
    setup: Setup
    jobs: Sequence[Job[object]]
    harness: str  # a digest of the code, which has to be the same on every host
