"""The public API, for scenarios. docs/writing-a-scenario.md is its manual, and docs/api.md lists it."""

from typing import TYPE_CHECKING

from dmagate.architectures.pages import page_size as _page_size
from dmagate.devices.adversary import Adversary
from dmagate.devices.generic_disk import GenericDisk
from dmagate.devices.generic_nic import GenericNic
from dmagate.devices.journal import Access, Journal
from dmagate.devices.nic import Nic
from dmagate.devices.nvme import Nvme
from dmagate.devices.observer import IommuState, Observer, Route, Translation
from dmagate.devices.span import Span
from dmagate.devices.virtio_nic import VirtioNic, Virtqueue
from dmagate.devices.ways import Listing, Reach, Way
from dmagate.errors import Inconclusive, Missing, Mistimed, NotApplicable, Piece
from dmagate.guest.cpus import Cpus
from dmagate.guest.disk import Disk
from dmagate.guest.driver import Driver
from dmagate.guest.effect import Effect
from dmagate.guest.memory import KernelMemory, Memory, PageCache, Reusable, UserMemory
from dmagate.guest.module import Answer, CanaryModule, Command, Object
from dmagate.guest.nvme import NvmeDisk
from dmagate.guest.other import Other
from dmagate.guest.pools import Pool
from dmagate.guest.session import Session
from dmagate.guest.stops import Stop, Stops
from dmagate.guest.symbols import Symbol, Symbols
from dmagate.machine.agent import Agent, Call, Out, Reply, Sys
from dmagate.machine.tables import Weakness
from dmagate.rules import leftovers
from dmagate.rules.bulk import Bulk, DiskBulk, NicBulk
from dmagate.rules.cases import Cases
from dmagate.rules.io_lender import IoLender
from dmagate.rules.lending import BOUNCED, DATA, SCRIBBLE, Lender, Lent, Secrets
from dmagate.rules.loans import Api, Direction, Loan, Option, Segment
from dmagate.rules.module_lender import ModuleLender
from dmagate.rules.planting import Planted
from dmagate.rules.waiting import await_flush
from dmagate.scenarios.definition import DMA_LAYER, RECEIVE_PATH, Need, Scenario, Variant, scenario
from dmagate.scenarios.guest import Guest
from dmagate.scenarios.sizes import MANY_SIZES, at_many_sizes
from dmagate.scenarios.sweeps import module_variant, sweep, sweeps
from dmagate.scenarios.variants import Owner, flows, owners, pools
from dmagate.traffic import inspections
from dmagate.traffic.endpoints import Arrival, DatagramListener, Endpoint, Held, Listener, Ports, Router, SynListener
from dmagate.traffic.flows import ALLOWED, FORBIDDEN, Flow, Packet
from dmagate.traffic.frames import FramePath, Seen
from dmagate.traffic.link import Link
from dmagate.traffic.network import Network
from dmagate.traffic.readers import BANNED, PERMITTED, Reader
from dmagate.traffic.skb import Skb
from dmagate.values.shutdown import shut_down
from dmagate.values.sweep import false_values

PAGE: int  # the size of the guest's pages: a scenario's file is imported anew for the kernel under test


if not TYPE_CHECKING:  # which would take any misspelt name for this

    def __getattr__(name: str) -> int:
        if name != "PAGE":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _page_size()


__all__ = [
    "ALLOWED",
    "BANNED",
    "BOUNCED",
    "DATA",
    "DMA_LAYER",
    "FORBIDDEN",
    "MANY_SIZES",
    "PAGE",
    "PERMITTED",
    "RECEIVE_PATH",
    "SCRIBBLE",
    "Access",
    "Adversary",
    "Agent",
    "Answer",
    "Api",
    "Arrival",
    "Bulk",
    "Call",
    "CanaryModule",
    "Cases",
    "Command",
    "Cpus",
    "DatagramListener",
    "Direction",
    "Disk",
    "DiskBulk",
    "Driver",
    "Effect",
    "Endpoint",
    "Flow",
    "FramePath",
    "GenericDisk",
    "GenericNic",
    "Guest",
    "Held",
    "Inconclusive",
    "IoLender",
    "IommuState",
    "Journal",
    "KernelMemory",
    "Lender",
    "Lent",
    "Link",
    "Listener",
    "Listing",
    "Loan",
    "Memory",
    "Missing",
    "Mistimed",
    "ModuleLender",
    "Need",
    "Network",
    "Nic",
    "NicBulk",
    "NotApplicable",
    "Nvme",
    "NvmeDisk",
    "Object",
    "Observer",
    "Option",
    "Other",
    "Out",
    "Owner",
    "Packet",
    "PageCache",
    "Piece",
    "Planted",
    "Pool",
    "Ports",
    "Reach",
    "Reader",
    "Reply",
    "Reusable",
    "Route",
    "Router",
    "Scenario",
    "Secrets",
    "Seen",
    "Segment",
    "Session",
    "Skb",
    "Span",
    "Stop",
    "Stops",
    "Symbol",
    "Symbols",
    "SynListener",
    "Sys",
    "Translation",
    "UserMemory",
    "Variant",
    "VirtioNic",
    "Virtqueue",
    "Way",
    "Weakness",
    "at_many_sizes",
    "await_flush",
    "false_values",
    "flows",
    "inspections",
    "leftovers",
    "module_variant",
    "owners",
    "pools",
    "scenario",
    "shut_down",
    "sweep",
    "sweeps",
]
