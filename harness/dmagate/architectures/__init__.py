"""One object for each architecture holds all in which its kernels and machines differ."""

from dmagate.architectures.arm64 import Arm64
from dmagate.architectures.base import Architecture, Image, Version
from dmagate.architectures.x86_64 import X86

X86_64, ARM64 = X86(), Arm64()
ARCHITECTURES: dict[str, Architecture] = {each.name: each for each in (X86_64, ARM64)}

__all__ = ["ARCHITECTURES", "ARM64", "X86_64", "Architecture", "Image", "Version"]
