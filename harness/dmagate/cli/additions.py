"""Refuses a user's module that the guests of a command would not run."""

from collections.abc import Collection, Iterable, Mapping
from itertools import product
from pathlib import Path

from dmagate.errors import UsageError
from dmagate.kernels import own
from dmagate.kernels.kernel import Addition, Kernel
from dmagate.machine.spec import Spec
from dmagate.machine.tables import BUILT_IN, IOMMUS, Part, Tables


def _unloaded(specs: Collection[Spec]) -> list[Addition]:
    loaded = {file for spec in specs for file in spec.modules}
    additions = next((spec.kernel.additions for spec in specs), ())
    return [each for each in additions if each.only_modules and not loaded & each.files]


def needed_by(spec: Spec, parts: Iterable[Path]) -> list[Path]:
    """Those of the --kernel arguments that a command for this guest alone accepts."""
    needless = {each.path for each in _unloaded([spec])}
    return [part for part in parts if part.absolute() not in needless]


def _built_in_by_config(kernel: Kernel) -> set[str]:
    """The modules of dmagate's own tables that the config shows to be in the image."""
    parts: list[Part] = [*BUILT_IN.devices.values(), *IOMMUS.values()]
    return {
        own.name_of(module)
        for part in parts
        if part.options
        if all((kernel.options or {}).get(option) == "y" for option in part.options)
        for module in part.modules
    }


def _require_loadable(kernel: Kernel, addition: Addition) -> None:
    if kernel.lacks(["MODULES"]):
        raise UsageError(f"{addition.path} cannot be loaded, as the kernel lacks CONFIG_MODULES. Build it with that.")
    if built_in := sorted(addition.names & {*kernel.built_in, *_built_in_by_config(kernel)}):
        raise UsageError(
            f"{addition.path} cannot take the place of {built_in[0]}, which is built into the kernel. "
            "Build the kernel with that as a module, or with your change in it."
        )


def _how_to_load(addition: Addition, specs: Collection[Spec], tables: Tables) -> str:
    by_option: dict[str, Mapping[str, Part]] = {"-d": tables.devices, "-p": tables.protections, "--iommu": IOMMUS}
    asked = {part.name for spec in specs for part in (spec.device, spec.protection, spec.iommu)}
    options = [
        f"{option} {name}"
        for option, table in by_option.items()
        for name, part in table.items()
        if name not in asked and addition.needed_by & {own.name_of(each) for each in part.modules}
    ]
    if options:
        return f"{' or '.join(options)} would load it"
    return f"A device or protection of --define would, with {min(addition.names)} as its `driver` or in its `modules`"


def _require_one_of_each(spec: Spec) -> None:
    first: dict[str, tuple[str, str]] = {}
    for path in filter(own.is_file, (*spec.protection.modules, *spec.device.modules)):
        file = spec.kernel.load_order[path][-1]
        other_path, other_file = first.setdefault(name := own.name_of(file), (path, file))
        if other_file != file:
            raise UsageError(f"{other_path} and {path} are both the module {name}, and they differ. Name only one.")


def _refuse_unloaded(specs: Collection[Spec], tables: Tables) -> None:
    for addition in _unloaded(specs):
        what = addition.path if len(addition.names) == 1 else f"any module of {addition.path}"
        raise UsageError(f"no guest of this command would load {what}. {_how_to_load(addition, specs, tables)}.")


def require_possible(kernel: Kernel, devices: Collection[str], tables: Tables) -> None:
    """Before anything is built: some guest with one of the devices, or with a default one, has to load each."""
    for addition in kernel.additions:
        _require_loadable(kernel, addition)
    used = [each for name, each in tables.devices.items() if (name in devices if devices else each.default)]
    iommus = [IOMMUS[name] for name in kernel.architecture.iommus]
    specs = [Spec(Path(), kernel, Path(), *parts) for parts in product(tables.protections.values(), used, iommus)]
    _refuse_unloaded(specs, tables)


def require_loaded(specs: Collection[Spec], tables: Tables) -> None:
    """`specs` are all the guests of the command."""
    for spec in specs:
        _require_one_of_each(spec)
    _refuse_unloaded(specs, tables)
