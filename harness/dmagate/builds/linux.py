"""Builds the reference kernel."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from pathlib import Path

from dmagate.builds import prebuilt
from dmagate.builds.tree import BuildTree, build_tree, compiler
from dmagate.errors import SetupError
from dmagate.host import cache, commands, paths
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES, Changes, version_of

CONFIGS = paths.GUEST_KERNEL / "config"
TESTABLE = CONFIGS / "testable.config"
# Without these, each build would differ and relink.
IDENTITY = ("KBUILD_BUILD_USER=dmagate", "KBUILD_BUILD_HOST=dmagate", "KBUILD_BUILD_VERSION=1")


class Reference(StrEnum):
    LTS = "lts"
    MAINLINE = "mainline"

    @property
    def project(self) -> str:
        """Its name in `origin.find` and `CHANGES`."""
        return "linux" if self is Reference.LTS else "mainline"


def options_in(config: Path | str) -> dict[str, str]:
    """Of a file, or of its text."""
    text = config if isinstance(config, str) else config.read_text(errors="replace")
    return dict(re.findall(r"^CONFIG_(\w+)=(.*?)\s*$", text, re.M))


def compiler_variable() -> str:
    """Assembly bypasses ccache, which overlooks .incbin and would pack an earlier kernel into the image."""
    return f"CC=$(if $(filter %.S,$<),gcc,{compiler()})"


def _wanted(fragments: Sequence[Path]) -> dict[str, str]:
    """A later fragment may take back what an earlier one asked for."""
    wanted: dict[str, str] = {}
    for fragment in fragments:
        unset = re.findall(r"^# CONFIG_(\w+) is not set$", fragment.read_text(), re.M)
        wanted = {name: value for name, value in wanted.items() if name not in unset} | options_in(fragment)
    return wanted


def _configure(building: BuildTree, make: commands.Command, changes: Changes, fragments: Sequence[Path]) -> None:
    config, stamp = building.objects / ".config", building.objects / "configured"
    wanted_key = cache.key(changes.key, *fragments)
    if stamp.exists() and stamp.read_text() == wanted_key:
        return
    stamp.unlink(missing_ok=True)
    building.run("configuring Linux", [*make, "tinyconfig"])
    merge = building.tree / "scripts/kconfig/merge_config.sh"
    commands.output([merge, "-m", config, *fragments], cwd=building.objects)
    building.run("merging the config fragments", [*make, "olddefconfig"])
    if refused := _wanted(fragments).items() - options_in(config).items():
        names = ", ".join(sorted(f"CONFIG_{name}" for name, _ in refused))
        raise SetupError(f"{version_of(building.tree)} did not take {names}")
    stamp.write_text(wanted_key)


def build(
    *,
    patches: Sequence[Path] = (),
    without: Sequence[Path] = (),
    flavour: str | None = None,
    reference: Reference = Reference.LTS,
) -> Path:
    """Return a folder with bzImage, vmlinux, config and the modules.

    `patches` go on top of the project's own, of which `without` names some to leave out. `flavour` names more
    fragments in guest-kernel/config, joined by +.
    """
    if not (patches or without or flavour) and (built := prebuilt.part(reference.project, reference.project)):
        return built
    source = origin.find(reference.project)
    changes = replace(CHANGES[reference.project], extra_patches=tuple(patches), left_out=tuple(without))
    fragments = [TESTABLE, CONFIGS / "reference.config"]
    if reference is Reference.MAINLINE:
        fragments.append(CONFIGS / "mainline.config")
    if flavour:
        fragments += [CONFIGS / f"{name}.config" for name in flavour.split("+")]
    # More drivers leave nearly every other object as it is, so they share the plain kernel's folder.
    # Mainline has page_pool even without vmxnet3.
    sharing = ("drivers", "drivers+vmxnet3") if reference is Reference.MAINLINE else ("drivers",)
    objects = flavour if flavour and flavour not in sharing else "objects"

    def make_all(folder: Path) -> None:
        with build_tree(source, changes, objects) as building:
            make = ["make", "-C", str(building.tree), f"O={building.objects}"]
            make += [compiler_variable(), f"-j{commands.cores()}", *IDENTITY]
            _configure(building, make, CHANGES[reference.project], fragments)
            building.run("building Linux", [*make, "bzImage", "modules"])
            shutil.copy(building.objects / "arch/x86/boot/bzImage", folder)
            shutil.copy(building.objects / "vmlinux", folder)
            shutil.copy(building.objects / "mm/dmapool_test.ko", folder)
            shutil.copy(building.objects / ".config", folder / "config")

    return cache.entry("linux", cache.key(source.key, changes.key, *fragments), make_all)
