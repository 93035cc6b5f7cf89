"""Builds a minimal QEMU with the adversary in it."""

import shutil
import sys
from pathlib import Path

from dmagate import cache, host
from dmagate.builds import prebuilt
from dmagate.builds.tree import build_tree, compiler
from dmagate.errors import SetupError
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

PROGRAM = "qemu-system-x86_64"
PLUGINS = ("contrib/plugins/dmagate/libcount.so", "contrib/plugins/dmagate/libaudit.so")
OPTIONS = (
    "--target-list=x86_64-softmmu",
    "--without-default-features",
    "--without-default-devices",
    "--with-devices-x86_64=dmagate",
    "--enable-tcg",
    "--enable-kvm",
    "--enable-plugins",
    "--enable-werror",
    "--enable-trace-backends=nop",
    "--disable-download",
    "--disable-debug-info",
    "--disable-fdt",
    "--disable-install-blobs",
    "--disable-qom-cast-debug",
)
FIRMWARE = {"bios-256k.bin": "seabios", "linuxboot_dma.bin": "qemu-system-data", "kvmvapic.bin": "qemu-system-data"}
FIRMWARE_FOLDERS = (Path("/usr/share/seabios"), Path("/usr/share/qemu"))


def _firmware(name: str, tree: Path) -> Path:
    """Upstream's tarball has the firmware. Debian's source has none, and its packages do."""
    for folder in (tree / "pc-bios", *FIRMWARE_FOLDERS):
        if (folder / name).is_file():
            return folder / name
    raise SetupError(f"the firmware {name} is not installed (Debian package: {FIRMWARE[name]})")


def build() -> Path:
    """Return the program. Its firmware and plugins lie beside it."""
    if built := prebuilt.part("qemu", "qemu"):
        return built / PROGRAM
    source, changes = origin.find("qemu"), CHANGES["qemu"]

    def make(folder: Path) -> None:
        with build_tree(source, changes) as building:
            for name in FIRMWARE:
                shutil.copy(_firmware(name, building.tree), folder)
            options = [f"--python={Path(sys.executable).with_name('python3')}", f"--cc={compiler()}", *OPTIONS]
            configured = building.objects / "configured"
            # The build's own venv leans on ours, so it is made again when ours has moved.
            if not configured.exists() or configured.read_text() != repr(options):
                configured.unlink(missing_ok=True)
                building.run("configuring QEMU", [building.tree / "configure", *options])
                configured.write_text(repr(options))
            building.run("building QEMU", ["ninja", f"-j{host.cores()}", PROGRAM, *PLUGINS])
            for built in (PROGRAM, *PLUGINS):
                shutil.copy(building.objects / built, folder)

    return cache.entry("qemu", cache.key(source.key, changes.key, *OPTIONS), make) / PROGRAM
