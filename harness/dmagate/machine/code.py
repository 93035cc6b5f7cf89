"""The tested code: the device's driver, the DMA layer and the IOMMU's driver."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from pydantic import BaseModel, ConfigDict

from dmagate.kernels import own
from dmagate.machine.spec import Spec
from dmagate.machine.tables import DEVICES
from dmagate.results.coverage import Role

DMA_LAYER = ("dma", "iommu-dma")


class Unit(BaseModel):
    """Code that is linked together. code.toml explains the fields."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    iommus: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # a user's `sources`, with all that lies under them
    modules: tuple[str, ...] = ()
    holds: str = ""
    names: str = ""
    not_names: str = ""
    after: str = ""
    until: str = ""

    @property
    def role(self) -> Role:
        return Role.DMA if self.name in DMA_LAYER else Role.IOMMU if self.iommus else Role.DRIVER

    def owns(self, file: str) -> bool:
        """The path may begin with the way to the kernel's tree."""
        inside = any(f"/{folder.strip('/')}/" in f"/{file}/" for folder in self.folders)
        return inside or any(map(PurePosixPath(file).match, self.files))


def _unit(name: str, modules: tuple[str, ...] = (), **table: object) -> Unit:
    return Unit.model_validate({"name": name, "modules": (name, *modules), "names": re.escape(name), **table})


UNITS = {
    name: _unit(name, **table) for name, table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text()).items()
}


def _of_device(spec: Spec) -> Iterator[Unit]:
    """A driver that the table lacks has the sources that its user has named, and functions that begin with its name."""
    kinds = [{*each.sources} for each in DEVICES.values() if each.kind == spec.device.kind]
    shared = set.intersection(*kinds or [{*each.sources} for each in DEVICES.values()])
    sources = tuple(path for path in spec.device.sources if path not in shared) if spec.device.defined_at else ()
    for module in spec.device.modules:
        name = own.name_of(spec.kernel.load_order.get(module, [module])[-1] if own.is_file(module) else module)
        unit = UNITS.get(name) or _unit(name)
        yield unit.model_copy(update={"folders": sources}) if module == spec.device.driver else unit


def tested_by(*specs: Spec) -> list[Unit]:
    drivers = (unit for spec in {spec.device.name: spec for spec in specs}.values() for unit in _of_device(spec))
    iommus = {spec.iommu.name for spec in specs}
    rest = (unit for unit in UNITS.values() if unit.role is Role.DMA or iommus.intersection(unit.iommus))
    return list(dict.fromkeys([*drivers, *rest]))
