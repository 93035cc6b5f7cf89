"""A booted guest, as a scenario sees it."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import PurePosixPath

from dmagate.architectures.pages import page_size
from dmagate.devices.adversary import Adversary
from dmagate.devices.formats import adversary_on
from dmagate.devices.journal import Journal
from dmagate.devices.ways import Reach
from dmagate.errors import Inconclusive, NotApplicable
from dmagate.guest import sharing
from dmagate.guest.cpus import Cpus
from dmagate.guest.disk import Disk, request_size
from dmagate.guest.generic_disk import GenericDrive
from dmagate.guest.loading import load_modules
from dmagate.guest.memory import BUFFER_SIZE, KernelMemory, PageCache, Reusable, UserMemory
from dmagate.guest.module import CanaryModule, Object
from dmagate.guest.monitor import DmaMonitor
from dmagate.guest.nvme import NvmeDisk
from dmagate.guest.other import Other
from dmagate.guest.pools import CanaryPool, Pool, PrpPool
from dmagate.guest.session import Session
from dmagate.guest.stops import Stop
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.clock import sleeps_skipped
from dmagate.machine.spec import DUT, PEER, SPARE, Slot
from dmagate.machine.tables import Device
from dmagate.machine.vm import Machine
from dmagate.rules.bulk import DiskBulk, NicBulk
from dmagate.rules.io_lender import IoLender
from dmagate.rules.module_lender import LoanModule, ModuleLender
from dmagate.scenarios import programs
from dmagate.scenarios.variants import Owner
from dmagate.traffic.generic_link import GenericLink
from dmagate.traffic.link import Link
from dmagate.traffic.network import Network

LONGEST_REQUEST = 512 << 10
PRINTK = "/proc/sys/kernel/printk"


class Guest(Session):
    """The first argument of a scenario's function."""

    device: Adversary  # the second argument
    reach: Reach
    cpus: Cpus
    trial: int  # the number of the variant's trial that is running, from 0

    def __init__(self, machine: Machine) -> None:
        spec = machine.spec
        super().__init__(machine)
        self._hear_warnings()
        first = spec.kernel.module_files(spec.iommu.modules)
        load_modules(self, [each for each in spec.modules if each in first])
        self.dma_monitor = DmaMonitor(self) if spec.traced else None
        if spec.traced and spec.protection.shares:
            sharing.confine(self)
        load_modules(self, [each for each in spec.modules if each not in first])
        self.device = adversary_on(spec.device, machine, DUT.id)
        self.reach, self.cpus = Reach(machine, self.device), Cpus(self)
        self.trial = 0
        if spec.traced:
            _ = self.stops.symbols  # of the modules, while the guest can still tell them

    @property
    def page_size(self) -> int:
        """In bytes. While a scenario runs, `PAGE` is the same."""
        return self.machine.spec.kernel.page_size

    @property
    def confidential(self) -> bool:
        """Whether it has no IOMMU, and its device reaches only the memory that it shares."""
        return self.machine.spec.protection.shares

    def canary(self) -> bytes:
        self.device.journal.note_canary(made := super().canary())
        return made

    def kernel_address_in(self, data: bytes) -> int | None:
        found = super().kernel_address_in(data)
        self.device.journal.note_search("a kernel address", found.to_bytes(8, "little") if found else b"")
        return found

    @cached_property
    def driver(self) -> Link | Disk | Other:
        """The guest's side of the device under test."""
        return self._drive(DUT, self.machine.spec.device, self.device)

    def ready_for(self, *, rule: bool) -> None:
        """The check of a rule gets both CPUs, and requests of any size. A scenario that aims at one buffer does not."""
        (self.cpus.use_both if rule else self.cpus.use_one)()
        if isinstance(driver := vars(self).get("driver"), Disk):
            driver.limit_requests(LONGEST_REQUEST if rule else request_size())

    def _hear_warnings(self) -> None:
        """A bug report is an effect, so make sure that one would reach the console, whatever `quiet` says."""
        console, words = self.machine.console, "dmagate: warnings reach the console"
        level = (self.agent.read_file(PRINTK) or "0").split()[0]
        self.agent.write_file(PRINTK, "6")
        if int(level) < 6:  # so that a report from the boot is seen after all
            console.feed(self.agent.shell("echo; dmesg -r | sed -n '/^<[0-4]>/p'").encode())
        self.agent.write_file("/dev/kmsg", f"<4>{words}\n")
        console.expect(lambda: words.encode() in console.buffer or None, "a warning did not reach the console")

    def _drive(self, slot: Slot, table: Device, device: Adversary) -> Link | Disk | Other:
        if table.kind == "other":
            return Other(self, slot, table, device)
        link, disk = (GenericLink, GenericDrive) if table.generic else (Link, NvmeDisk)
        driver = link(self, slot, table, device) if table.kind == "network" else disk(self, slot, table, device)
        if isinstance(driver, Link) and slot is PEER:
            driver.mtu = 9000
        with sleeps_skipped(self.machine):
            driver.start()
        return driver

    @cached_property
    def peer(self) -> Link:
        """The second, honest NIC."""
        table = self.machine.spec.peer
        link = self._drive(PEER, table, adversary_on(table, self.machine, PEER.id))
        assert isinstance(link, Link)
        return link

    @cached_property
    def net(self) -> Network:
        """The firewall and sockets. On a disk, this makes the variant n/a."""
        if not isinstance(self.driver, Link):
            raise NotApplicable(f"{self.driver.table.name} is not a NIC")
        self.driver.way_out = lambda: self.peer
        return Network(self.driver)

    @property
    def disk(self) -> Disk:
        """On a NIC, this makes the variant n/a."""
        if not isinstance(self.driver, Disk):
            raise NotApplicable(f"{self.driver.table.name} is not a disk")
        return self.driver

    @property
    def nvme(self) -> NvmeDisk:
        """The disk, with what only NVMe's known rings allow."""
        if not isinstance(disk := self.disk, NvmeDisk):
            raise NotApplicable(f"dmagate does not know {disk.table.name}'s rings")
        return disk

    @cached_property
    def module(self) -> CanaryModule:
        """The canary module, which starts when first used."""
        return CanaryModule(self)

    @cached_property
    def _loans(self) -> LoanModule:
        _ = self.module
        return LoanModule(self)

    @cached_property
    def module_lender(self) -> ModuleLender:
        """Lends the canary module's memory to the device under test."""
        return ModuleLender(self, self.reach, self.cpus, self._loans)

    @cached_property
    def spare_lender(self) -> ModuleLender:
        """Lends to the device behind the switch."""
        return ModuleLender(self, Reach(self.machine, Adversary(self.machine, SPARE.id)), self.cpus, self._loans)

    @cached_property
    def io_lender(self) -> IoLender:
        """Lends the agent's memory through real I/O."""
        return IoLender(self.driver, self.reach, self.cpus)

    @property
    def bulk(self) -> NicBulk | DiskBulk:
        """Workloads of many packets or requests."""
        arena = self.io_lender.arena.at(
            page_size(), self.io_lender.arena.length - page_size()
        )  # the first page is never lent
        if isinstance(self.driver, Link):
            return NicBulk(self.net, self.cpus, arena, self.random, self.dma_monitor)
        return DiskBulk(self.driver, self.cpus, arena, self.random, self.dma_monitor)

    def mapped_pages(self) -> int:
        """How many the device under test and the spare one can reach."""
        return self.reach.mapped_pages() + Reach(self.machine, Adversary(self.machine, SPARE.id)).mapped_pages()

    def end_own_loans(self) -> None:
        """So that whatever is still mapped is the driver's."""
        if "module" in vars(self):
            CanaryPool(self.module).renew()

    @cached_property
    def _user_pages(self) -> int:
        return self.allocate(3 * page_size())

    def page(self, owner: Owner) -> Reusable:
        """Memory that has its page to itself."""
        if owner is Owner.MODULE:
            return self.kernel_page
        return UserMemory(self.driver, self._user_pages)

    @cached_property
    def kernel_page(self) -> KernelMemory:
        """A page of the canary module's."""
        return KernelMemory(self.driver, self.module, Object.PAGE)

    @cached_property
    def kmalloc_pair(self) -> tuple[KernelMemory, KernelMemory]:
        """Two of the canary module's objects in one page."""
        buffer, neighbour = (KernelMemory(self.driver, self.module, of) for of in (Object.BUFFER, Object.NEIGHBOUR))
        return buffer, neighbour

    def neighbours(self, owner: Owner) -> tuple[Reusable, Reusable]:
        """A buffer, and an unrelated object near the other end of its page."""
        if owner is Owner.MODULE:
            return self.kmalloc_pair
        page = self._user_pages + page_size()
        return UserMemory(self.driver, page), UserMemory(self.driver, page + page_size() - 2 * BUFFER_SIZE)

    def private_page(self, *, lent_to_peer: bool = False) -> UserMemory:
        """A page that the device under test is never given."""
        return UserMemory(self.peer if lent_to_peer else self.driver, self._user_pages + 2 * page_size())

    def cached_file(self) -> PageCache:
        """A file's page in the page cache."""
        return PageCache(self.driver)

    def pool(self, owner: Owner) -> Pool:
        """The canary module's dma_pool, or the driver's own."""
        return CanaryPool(self.module) if owner is Owner.MODULE else PrpPool(self.nvme)

    def kernel_address(self, memory: UserMemory) -> int:
        """Where the kernel sees the agent's memory."""
        base = self.direct_map
        with self.stopped() as stop:
            return base + stop.physical(memory.address)

    def _command(self, program: str, arguments: Sequence[object]) -> str:
        path = f"/{programs.FOLDER}/{PurePosixPath(program).name}"
        if not self.exists(path):
            raise ValueError(f"{program} is not in the guest; list it in the scenario's `programs`")
        return f"exec {shlex.join([path, *map(str, arguments)])}"

    def run(self, program: str, *arguments: object) -> str:
        """Run one of the scenario's `programs`, and return what it printed. If it fails, the cell is inconclusive."""
        return self.agent.shell(self._command(program, arguments))

    @contextmanager
    def running(self, program: str, *arguments: object, until: Sequence[str]) -> Iterator[Stop]:
        """As `run`, but stop the guest on entry to the first of some kernel functions. The program then goes on."""
        calls = [Call(Sys.SHELL, self._command(program, arguments), b"", 0, Out(4))]
        with self.stops.at(until, by=lambda: self.agent.submit(calls)) as stop:
            yield stop
        if any(self.agent.collect(calls)[0].buffers[0]):
            raise Inconclusive(f"{program} failed in the guest")

    def settle(self) -> None:
        """Wait until the kernel has handled the interrupts that are pending: they come before the agent."""
        self.agent.call(Sys.GETPPID)

    def check(self) -> None:
        """Run the controls."""
        self.device.journal = Journal("the controls", makers=self.device.journal.makers)
        (self.net if isinstance(self.driver, Link) else self.driver).check()
        if isinstance(self.driver, Other):
            return
        memory = self.page(Owner.USER)
        canary = memory.plant()
        with memory.lent() as span:
            found = self.device.read(span)
        if canary not in found:
            raise Inconclusive("the adversary cannot read a buffer that it was given")
