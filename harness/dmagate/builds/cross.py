"""The host's compiler and binutils for a guest's architecture."""

from dmagate.architectures import Architecture
from dmagate.errors import SetupError
from dmagate.host import commands


def prefix(architecture: Architecture) -> str:
    """Of the names of GNU's tools for it."""
    return f"{architecture.cpu}-linux-gnu-" if not architecture.native else ""


def libc_package(architecture: Architecture) -> str:
    """What the agent is linked with."""
    return f"libc6-dev-{architecture.debian}-cross"


def tool(architecture: Architecture, name: str) -> str:
    if architecture.native:
        return commands.tool(name)
    if installed := commands.find(program := prefix(architecture) + name):
        return installed
    target = prefix(architecture).rstrip("-")
    packages = f"gcc-{target} {libc_package(architecture)}" if name == "gcc" else f"binutils-{target}"
    raise SetupError(f"{program} is not installed; apt install {packages}")
