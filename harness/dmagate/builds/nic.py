"""Builds the standalone NIC, on the libvfio-user that QEMU's source bundles."""

import shutil
from pathlib import Path

from dmagate.builds import prebuilt
from dmagate.builds.tree import BuildTree, build_tree
from dmagate.errors import SetupError
from dmagate.host import cache, paths
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

SOURCE = paths.MALICIOUS_NIC / "vfio-user"
PROGRAM = "dmagate-nic"
LIBRARY = "subprojects/libvfio-user"
SANITIZERS = ("-Db_sanitize=address,undefined", "-Dc_args=-fno-sanitize-recover=all")


def _lay_out(building: BuildTree, project: Path) -> None:
    """Copy only what has changed, so that ninja builds only that."""
    if not (building.tree / LIBRARY / "meson.build").is_file():
        raise SetupError(f"QEMU's source lacks {LIBRARY}. In a git tree, run `meson subprojects download` first.")
    if not (project / LIBRARY).is_symlink():
        (project / LIBRARY).parent.mkdir(parents=True, exist_ok=True)
        (project / LIBRARY).symlink_to(building.tree / LIBRARY)
    for file in cache.files_in(SOURCE):
        copy = project / file.name
        if not copy.exists() or copy.read_bytes() != file.read_bytes():
            shutil.copy(file, copy)


def build(*, sanitized: bool = False) -> Path:
    if not sanitized and (built := prebuilt.part("nic", "qemu")):
        return built / PROGRAM
    source, flavour = origin.find("qemu"), "nic-sanitized" if sanitized else "nic"

    def make(folder: Path) -> None:
        with build_tree(source, CHANGES["qemu"], flavour) as building:
            project = building.objects.with_name("nic-source")
            _lay_out(building, project)
            # Always, since the meson that configured it last may be gone.
            setup = ["meson", "setup", "--reconfigure", *SANITIZERS * sanitized]
            building.run("configuring the standalone NIC", [*setup, building.objects, project])
            building.run("building the standalone NIC", ["ninja", PROGRAM])
            shutil.copy(building.objects / PROGRAM, folder)

    return cache.entry("nic", cache.key(source.key, SOURCE, flavour), make) / PROGRAM
