"""The compiler and binutils for a guest's architecture: the host's, or else Debian's, unpacked when first needed."""

from pathlib import Path

from dmagate.architectures import Architecture
from dmagate.builds import toolchain
from dmagate.host import commands

GCC = 12  # as Debian 12's kernels are built with it, one download serves both them and the agent


def tool(architecture: Architecture, name: str) -> str:
    if architecture.native:
        return commands.tool(name)
    name = toolchain.prefix(architecture) + name
    if installed := commands.find(name):
        return installed
    folder = Path(*toolchain.fetch("gcc", GCC, architecture).path)
    return str(folder / (f"{name}-{GCC}" if name.endswith("gcc") else name))


def compiler(architecture: Architecture) -> list[str]:
    """The command that compiles and links a program."""
    gcc = tool(architecture, "gcc")
    if architecture.native or commands.find(Path(gcc).name) == gcc:
        return [gcc]
    return [gcc, f"--sysroot={Path(gcc).parents[2]}"]  # the C library names its own files by absolute paths
