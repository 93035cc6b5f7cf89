"""Reads a user's own devices and protections from the files of --define."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from dmagate.cell.plan import hint
from dmagate.cli import cmdline
from dmagate.errors import UsageError
from dmagate.host import paths
from dmagate.host.files import read_toml
from dmagate.kernels import own
from dmagate.machine import generic
from dmagate.machine.tables import DEVICES, NO_IOMMU, PROTECTIONS, Device, Protection, Tables, Weakness

MAX_STEP = 4096  # characters


def _word(text: object) -> object:
    return text.strip().lower() if isinstance(text, str) else text


def _option(text: str) -> str:
    if not re.fullmatch(r"\w+", text, re.A):
        raise ValueError(f"'{text}' is not the name of a kernel option")
    return text.upper().removeprefix("CONFIG_")


def _module(text: str) -> str:
    if not own.is_file(text) and not re.fullmatch(r"\w[\w-]*", text, re.A):
        raise ValueError(f"'{text}' is neither a module's name nor a .ko file")
    return text


def _arguments(text: str) -> str:
    try:
        return re.sub(r"\s*[\r\n]\s*", " ", cmdline.joined([text], "it"))
    except UsageError as error:
        raise ValueError(error) from error


def _model(text: str) -> str:
    model, *properties = (re.sub(r"\s*=\s*", "=", piece.strip()) for piece in text.split(","))
    if not re.fullmatch(r"\w[\w.-]*", model, re.A):
        raise ValueError(f"'{text}' does not begin with the name of a QEMU model")
    if model.lower().startswith(generic.OF_THE_HOST):
        raise ValueError(f"{model} would give the guest a device or a socket of the host's")
    properties = [each for each in properties if each != "romfile="]  # as dmagate has it anyway
    for each in filter(None, properties):
        if not re.fullmatch(r"[\w.-]+=[ -~]*", each, re.A):
            raise ValueError(f"'{each}' is not of the form property=value")
        if (name := each.partition("=")[0]) in generic.RESERVED:
            raise ValueError(f"dmagate sets the property {name} itself")
    return ",".join([model.lower(), *filter(None, properties)])


Module = Annotated[str, AfterValidator(_module)]


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    summary: str = ""
    append: Annotated[str, AfterValidator(_arguments)] = ""
    options: tuple[Annotated[str, AfterValidator(_option)], ...] = ()
    modules: tuple[Module, ...] = ()


class DeviceTable(Table):
    kind: Annotated[Literal["network", "disk", "other"], BeforeValidator(_word)]
    qemu: Annotated[str, AfterValidator(_model)]
    driver: Module
    sources: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    steps: tuple[Annotated[str, Field(min_length=1, max_length=MAX_STEP)], ...] = ()
    rings: Annotated[Literal["known", "unknown"], BeforeValidator(_word)] = "known"
    workload: Annotated[str, Field(max_length=MAX_STEP)] = ""


class ProtectionTable(Table):
    extends: Annotated[str, BeforeValidator(_word)]
    adds: tuple[Annotated[Weakness, BeforeValidator(_word)], ...] = ()
    confirm: dict[Annotated[str, Field(min_length=1)], str] = {}


T = TypeVar("T", bound=Table)


def _keys(found: object, where: str) -> dict[str, Any]:
    if not isinstance(found, dict):
        raise UsageError(f"{where} has to be a table, as in [device.NAME] or [protection.NAME]")
    plain: dict[str, Any] = {}
    for key, value in found.items():
        if (name := key.strip().lower()) in plain:
            raise UsageError(f"{where} has {name} twice")
        plain[name] = value
    return plain


def _checked(kind: type[T], found: object, where: str) -> T:
    try:
        return kind.model_validate(_keys(found, where))
    except ValidationError as error:
        # A misspelt key is also missing, and the spelling is the cause.
        first = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        key, keys = str(first["loc"][0]), list(kind.model_fields)
        causes = {
            "extra_forbidden": f"there is no such key.{hint(key, keys)} The keys are {', '.join(keys)}.",
            "missing": "it is missing",
            "value_error": first["msg"].removeprefix("Value error, "),
            "tuple_type": f"it has to be a list in square brackets, and not {first['input']!r}",
        }
        cause = causes.get(first["type"], f"{first['msg']}, and not {first['input']!r}")
        raise UsageError(f"{where}.{key}: {cause}") from error


def _located(module: str, file: Path, where: str) -> str:
    """A .ko file is sought from the folder of the file that names it."""
    if not own.is_file(module):
        return module.lower()
    if not (path := (file.parent / paths.expanded(module)).absolute()).is_file():
        raise UsageError(f"{where}: there is no file {path}")
    return str(path)


def _tables(file: Path) -> Iterator[tuple[str, DeviceTable | ProtectionTable, str]]:
    sections = _keys(read_toml(file), str(file))
    if not any(sections.values()):
        raise UsageError(f"{file} has no table [device.NAME] or [protection.NAME]")
    for section, named in sections.items():
        if section not in (known := ("device", "protection")):
            raise UsageError(f"{file}: {section}: only device and protection can be defined.{hint(section, known)}")
        for name, found in _keys(named, f"{file}: {section}").items():
            where = f"{file}: {section}.{name}"
            if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,39}", name) or name == NO_IOMMU:
                raise UsageError(f"{where}: a name has up to 40 letters, digits, - and _, and is not '{NO_IOMMU}'")
            table = (
                _checked(DeviceTable, found, where) if section == "device" else _checked(ProtectionTable, found, where)
            )
            table.modules = tuple(_located(each, file, f"{where}.modules") for each in table.modules)
            if isinstance(table, DeviceTable):
                if bool(table.workload) != (table.kind == "other"):
                    raise UsageError(f'{where}.workload: a device has one if its kind is "other", and only then')
                table.driver = _located(table.driver, file, f"{where}.driver")
            yield name, table, where


def _protection(name: str, table: ProtectionTable, where: str, base: Protection) -> Protection:
    inherited = {
        "append": f"{base.append} {table.append}".strip(),
        "options": (*base.options, *table.options),
        "modules": (*base.modules, *table.modules),
        "confirm": base.confirm | table.confirm,
        "claims": tuple(dict.fromkeys((*base.claims, *table.adds))),
    }
    given = table.model_dump(exclude={"adds"})
    return base.model_copy(update=given | inherited | {"name": name, "defined_at": where})


def _protections(waiting: Mapping[str, tuple[ProtectionTable, str]]) -> tuple[Protection, ...]:
    """One may extend another that comes later, or in another file."""
    known = dict(PROTECTIONS)
    while left := {name: each for name, each in waiting.items() if name not in known}:
        ready = {
            name: _protection(name, table, where, known[table.extends])
            for name, (table, where) in left.items()
            if table.extends in known
        }
        if not ready:
            table, where = min(left.values(), key=lambda each: each[0].extends in left)
            unknown = f"there is no protection '{table.extends}'.{hint(table.extends, [*known, *left])}"
            raise UsageError(f"{where}.extends: {'it leads round in a circle' if table.extends in left else unknown}")
        known |= ready
    return tuple(each for each in known.values() if each.defined_at)


def load(files: Sequence[Path] | None) -> Tables:
    devices: dict[str, Device] = {}
    protections: dict[str, tuple[ProtectionTable, str]] = {}
    for file in {file.resolve(): file for file in files or ()}.values():
        for name, table, where in _tables(file):
            if name in ({*DEVICES, *devices} if isinstance(table, DeviceTable) else {*PROTECTIONS, *protections}):
                raise UsageError(f"{where}: that name is taken, by dmagate or by an earlier file")
            if isinstance(table, DeviceTable):
                devices[name] = Device.defined_one(name, table.model_dump() | {"defined_at": where}, DEVICES)
            else:
                protections[name] = table, where
    return Tables(tuple(devices.values()), _protections(protections))


def bases(tables: Tables) -> dict[str, str]:
    """For each defined protection, the built-in one that it builds on."""

    def base(each: Protection) -> str:
        return base(tables.protections[each.extends]) if each.defined_at and each.extends else each.name

    return {each.name: base(each) for each in tables.defined_protections}


def twins(tables: Tables) -> dict[str, str]:
    """For each defined device whose driver a built-in one is named after, that name."""
    return {each.name: each.driver for each in tables.defined_devices if each.driver in DEVICES}
