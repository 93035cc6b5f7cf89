"""Builds a minimal QEMU with the adversary in it."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import libfdt, prebuilt
from dmagate.builds.tree import BuildTree, build_tree, compiler
from dmagate.errors import SetupError
from dmagate.host import cache, commands
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

PLUGINS = ("contrib/plugins/dmagate/libcount.so", "contrib/plugins/dmagate/libaudit.so")
# Another compiler may warn of QEMU's own code, which is no reason to fail. CI sets this, whatever its compiler.
WERROR = "DMAGATE_WERROR"
OPTIONS = (
    "--without-default-features",
    "--without-default-devices",
    "--enable-tcg",
    "--enable-attr",
    "--enable-virtfs",
    "--enable-werror" if commands.system() == commands.HOME_SYSTEM or os.getenv(WERROR) else "--disable-werror",
    "--enable-trace-backends=nop",
    "--disable-download",
    "--disable-debug-info",
    "--disable-install-blobs",
    "--disable-qom-cast-debug",
)
# GCC passes over a precompiled header that does not fit a file, and lists what went into one that does.
PRECOMPILING = "--extra-cflags=-Wno-invalid-pch -fpch-deps"
FIRMWARE_FOLDERS = (Path("/usr/share/seabios"), Path("/usr/share/qemu"))


def program_for(architecture: Architecture) -> str:
    return f"qemu-system-{architecture.cpu}"


PROGRAM, FIRMWARE = program_for(X86_64), X86_64.firmware  # of the host's architecture


def _firmware(name: str, package: str, tree: Path) -> Path:
    """Upstream's tarball has the firmware. Debian's source has none, and its packages do."""
    for folder in (tree / "pc-bios", *FIRMWARE_FOLDERS):
        if (folder / name).is_file():
            return folder / name
    raise SetupError(f"the firmware {name} is not installed (Debian package: {package})")


def _precompile_header(building: BuildTree) -> None:
    """Each file starts with osdep.h, and reading that is half of the work for most."""
    building.run("listing QEMU's options", ["ninja", "config-poison.h"])
    commands = json.loads((building.objects / "compile_commands.json").read_text())
    folder = building.objects / "qemu/osdep.h.gch"
    folder.mkdir(parents=True, exist_ok=True)
    for library in ("libqemuutil", "libsystem"):  # nearly all files have the flags of one of these
        words = shlex.split(next(each["command"] for each in commands if each["output"].startswith(f"{library}.")))
        header = ["-x", "c-header", str(building.tree / "include/qemu/osdep.h"), "-o", str(folder / library)]
        building.run("precompiling a header", [*words[: words.index("-MD")], "-MD", "-MF", os.devnull, *header])


def build(architecture: Architecture = X86_64) -> Path:
    """Return the program. Its firmware and plugins lie beside it."""
    program, cpu, plugins = program_for(architecture), architecture.cpu, PLUGINS * architecture.plugins
    if built := prebuilt.part(prebuilt.name_for("qemu", architecture), "qemu"):
        return built / program
    source, changes = origin.find("qemu"), CHANGES["qemu"]
    chosen = [f"--target-list={cpu}-softmmu", f"--with-devices-{cpu}=dmagate", *OPTIONS]
    chosen += ["--enable-plugins"] if plugins else []

    def make(folder: Path) -> None:
        with build_tree(source, changes, "objects" if architecture.native else cpu) as building:
            for name, package in architecture.firmware.items():
                shutil.copy(_firmware(name, package, building.tree), folder)
            options = [f"--python={Path(sys.executable).with_name('python3')}", f"--cc={compiler()}", *chosen]
            options.append(PRECOMPILING)
            options += libfdt.configure_options(building.tree) if architecture.device_tree else ["--disable-fdt"]
            configured = building.objects / "configured"
            # The build's own venv leans on ours, so it is made again when ours has moved.
            if not configured.exists() or configured.read_text() != repr(options):
                configured.unlink(missing_ok=True)
                building.run("configuring QEMU", [building.tree / "configure", *options])
                configured.write_text(repr(options))
            _precompile_header(building)
            building.run("building QEMU", ["ninja", f"-j{commands.cores()}", program, *plugins])
            for built in (program, *plugins):
                shutil.copy(building.objects / built, folder)

    return cache.entry("qemu", cache.key(source.key, changes.key, *chosen), make) / program
