"""Gives code its file and line, where there is debug information."""

import re
from collections.abc import Mapping
from pathlib import Path

from dmagate import host
from dmagate.errors import Inconclusive
from dmagate.guest.symbols import Symbols
from dmagate.kernels import own
from dmagate.kernels.kernel import Kernel
from dmagate.kernels.modules import WHOLE

# Spread over the kernel, so that another build is unlikely to have all at the same distances.
LANDMARKS = ("_stext", "dma_alloc_attrs", "vfs_read", "pci_enable_device", "_etext")


def _slide(vmlinux: Path, symbols: Symbols) -> int:
    """How far KASLR has moved the kernel."""
    linked = dict(re.findall(r"^(\S+) \w (\w+)", host.output(["nm", "--portability", vmlinux]), re.M))
    slides = {s.start - int(linked.get(s.label, "0"), 16) for s in symbols.all if s.label in LANDMARKS}
    if len(slides) != 1:
        raise Inconclusive(f"{vmlinux} is not the kernel that booted")
    return slides.pop()


def _look_up(elf: Path, questions: Mapping[int, str]) -> dict[int, str]:
    asked = "\n".join(questions.values()).encode()
    answers = host.output(["addr2line", "--exe", elf], stdin=asked).splitlines()
    found = (re.match(r"[^?].*?:[1-9]\d*", answer) for answer in answers)
    return {pc: line[0] for pc, line in zip(questions, found, strict=True) if line}


def lines_of(kernel: Kernel, symbols: Symbols, pcs: set[int]) -> dict[int, str]:
    places = {pc: symbol for pc in pcs if (symbol := symbols.at(pc))}
    lines: dict[int, str] = {}
    if kernel.vmlinux:
        slide = _slide(kernel.vmlinux, symbols)
        lines |= _look_up(kernel.vmlinux, {pc: hex(pc - slide) for pc, at in places.items() if not at.module})
    for module in kernel.modules.glob("*.ko") if kernel.modules else ():
        name = own.name_of(module.name)
        if inside := {pc: f"{at.label}+{pc - at.start:#x}" for pc, at in places.items() if at.module == name}:
            whole = module.parent / WHOLE / module.name
            lines |= _look_up(whole if whole.exists() else module, inside)
    return lines
