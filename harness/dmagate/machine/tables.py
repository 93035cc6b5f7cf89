"""The protections, devices and IOMMUs, as their TOML tables describe them."""

import tomllib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from types import MappingProxyType
from typing import Any

from pydantic import BaseModel, ConfigDict

from dmagate.machine import generic


class Weakness(StrEnum):
    """What a scenario makes use of. Each protection claims to remove some of these."""

    UNMAPPED = "unmapped"
    RIGHTS = "rights"
    WINDOW = "window"
    SUBPAGE = "subpage"
    STALE = "stale"
    POOL = "pool"
    DRIVER = "driver"


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    summary: str = ""
    default: bool = False
    qemu: tuple[str, ...] = ()
    append: str = ""
    options: tuple[str, ...] = ()  # of the kernel's config, less CONFIG_
    modules: tuple[str, ...] = ()  # names, or the paths of a user's .ko files
    defined_at: str = ""  # the file and table, if it is a user's


class Protection(Part):
    iommu: bool = True
    shares: bool = False  # it is a confidential guest
    as_found: bool = False
    extends: str | None = None
    claims: tuple[Weakness, ...] = ()  # its own, after those of the one that it extends
    confirm: dict[str, str] = {}

    @property
    def confines(self) -> bool:
        return self.iommu or self.shares

    @property
    def needs_external_port(self) -> bool:
        return any("{external_port}" in argument for argument in self.qemu)


class Device(Part):
    model: str
    driver: str
    interrupts: tuple[str, ...]
    can: tuple[str, ...]
    standalone: bool = False
    sources: tuple[str, ...] = ()  # the kernel files and folders of its driver, and of what that calls
    steps: tuple[str, ...] = ()  # shell commands that add to its life cycle, with $DEVICE and $PCI
    workload: str = ""  # the shell command that makes a device of the kind `other` work
    staged: bool = False  # the model reads its medium into a buffer of its own, and then copies that whole

    @property
    def kind(self) -> str:
        return self.can[0]

    @property
    def generic(self) -> bool:
        return self.model == generic.GENERIC

    @staticmethod
    def generic_one(name: str, table: dict[str, Any], known: Mapping[str, "Device"]) -> "Device":
        """Its sources are its driver's, and all that the other devices of its kind have in common."""
        own = known["e1000e" if table["kind"] == "network" else "nvme"].sources
        shared = [path for path in own if not path.startswith(("drivers/net/", "drivers/nvme/", "include/linux/nvme"))]
        if table["kind"] == "other":
            shared = [path for path in shared if path in known["e1000e"].sources]
        found = generic.table(**table) | {"name": name, "sources": (*table["sources"], *shared)}
        return Device.model_validate(found)

    @staticmethod
    def defined_one(name: str, table: dict[str, Any], known: Mapping[str, "Device"]) -> "Device":
        """If dmagate knows the rings of its model, it is that device with the user's properties and module."""
        rings, device = table.pop("rings"), Device.generic_one(name, table, known)
        model, comma, own = table["qemu"].replace("{", "{{").replace("}", "}}").partition(",")
        alike = (each for each in known.values() if each.kind == device.kind and not each.generic)
        twin = next((each for each in alike if any(text.startswith(f"{model},") for text in each.qemu)), None)
        if not twin or rings == "unknown" or generic.has_other_rings(model, own):
            return device
        return device.model_copy(
            update=twin.model_dump(include={"model", "can", "interrupts"})
            | {"qemu": tuple(text + comma + own if text.startswith(f"{model},") else text for text in twin.qemu)}
            | {"steps": (*twin.steps, *device.steps)}
        )


class Iommu(Part):
    hides: dict[Weakness, str] = {}
    passes_detached: bool = False  # the host lets a device that is in no domain reach all memory


def _load(file: str) -> Iterable[tuple[str, Any]]:
    return tomllib.loads(Path(__file__).with_name(file).read_text()).items()


def _protections() -> Iterator[tuple[str, Protection]]:
    claims: dict[str | None, tuple[Weakness, ...]] = {None: ()}
    for name, table in _load("protections.toml"):
        claims[name] = (*claims[table.get("extends")], *table.pop("adds", ()))
        yield name, Protection(name=name, claims=claims[name], **table)


def _devices() -> dict[str, Device]:
    known = {name: Device(name=name, **table) for name, table in _load("devices.toml")}
    return known | {name: Device.generic_one(name, table, known) for name, table in _load("generic.toml")}


PROTECTIONS = MappingProxyType(dict(_protections()))
DEVICES = MappingProxyType(_devices())
IOMMUS = MappingProxyType({name: Iommu(name=name, **table) for name, table in _load("iommus.toml")})

OFF, CONFIDENTIAL = "off", "confidential"
NO_IOMMU = "none"
PEERS = ("virtio-net", "e1000e")  # the honest NIC is the first of these that the kernel can drive
FIREWALL_MODULES = ("ipv6", "nf_tables", "nft_counter", "nft_compat", "xt_string", "ts_kmp", "ts_bm")
# Every guest has these. Those of a generic device or of a user's protection come only with a run that may use them.
ALL_MODULES = sorted(
    {*FIREWALL_MODULES, *(name for part in IOMMUS.values() for name in part.modules)}
    | {name for device in DEVICES.values() if not device.generic for name in device.modules}
)


@dataclass(frozen=True)
class Tables:
    """The devices and protections of one command: the built-in ones, and then those of --define."""

    defined_devices: tuple[Device, ...] = ()
    defined_protections: tuple[Protection, ...] = ()

    @property
    def devices(self) -> Mapping[str, Device]:
        return DEVICES | {each.name: each for each in self.defined_devices}

    @property
    def protections(self) -> Mapping[str, Protection]:
        return PROTECTIONS | {each.name: each for each in self.defined_protections}


BUILT_IN = Tables()
