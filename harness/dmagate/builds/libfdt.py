"""libfdt, without which QEMU cannot write a machine's device tree."""

import shutil
import tempfile
from pathlib import Path

from dmagate.errors import SetupError
from dmagate.host import cache, commands, progress
from dmagate.sources import debian


def _fetch(folder: Path) -> None:
    """Only the static library is kept, so that QEMU does not need the cache to start."""
    with progress.step("fetching libfdt"), tempfile.TemporaryDirectory(dir=folder) as root:
        debian.unpack_uninstalled("libfdt-dev", Path(root))
        for pattern in ("usr/include/*fdt*.h", "usr/lib/**/libfdt.a"):
            for file in Path(root).glob(pattern):
                shutil.copy(file, folder)


def configure_options(tree: Path) -> list[str]:
    """Upstream's tarball brings the library along, and Debian's source does not."""
    if (tree / "subprojects/dtc/meson.build").is_file():
        return ["--enable-fdt=internal"]
    if Path("/usr/include/libfdt.h").is_file():
        return ["--enable-fdt=system"]
    if not commands.find("apt-get"):
        raise SetupError("libfdt is not installed (Debian package: libfdt-dev)")
    folder = cache.entry("foreign", "libfdt", _fetch)
    return ["--enable-fdt=system", f"--extra-cflags=-isystem{folder}", f"--extra-ldflags=-L{folder}"]
