"""Gives code its file and line, where there is debug information."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from dmagate.builds import cross
from dmagate.errors import Inconclusive
from dmagate.guest.symbols import Symbols
from dmagate.host import commands
from dmagate.kernels import own
from dmagate.kernels.kernel import Kernel
from dmagate.kernels.modules import WHOLE

# Spread over the kernel, so that another build is unlikely to have all at the same distances.
LANDMARKS = ("_stext", "dma_alloc_attrs", "vfs_read", "pci_enable_device", "_etext")
FRAME = re.compile(r"([\w.]+)\+(0x[0-9a-f]+)(?:/0x[0-9a-f]+)?(?: \[(\w+)\])?$")

K = TypeVar("K")


class SourceFrame(NamedTuple):
    function: str
    file: str
    line: int


def _linked(kernel: Kernel, vmlinux: Path) -> list[tuple[str, str]]:
    return re.findall(
        r"^(\S+) \w (\w+)", commands.output([cross.tool(kernel.architecture, "nm"), "--portability", vmlinux]), re.M
    )


def modules_of(kernel: Kernel) -> Iterator[tuple[str, Path]]:
    """By name, with their debug information if they came with it."""
    for module in kernel.modules.glob("*.ko") if kernel.modules else ():
        whole = module.parent / WHOLE / module.name
        yield own.name_of(module.name), whole if whole.exists() else module


def _slide(kernel: Kernel, vmlinux: Path, symbols: Symbols) -> int:
    """How far KASLR has moved the kernel."""
    linked = dict(_linked(kernel, vmlinux))
    slides = {s.start - int(linked.get(s.label, "0"), 16) for s in symbols.labelled(LANDMARKS.__contains__)}
    if len(slides) != 1:
        raise Inconclusive(f"{vmlinux} is not the kernel that booted")
    return slides.pop()


def _frames(kernel: Kernel, elf: Path, questions: Mapping[K, str]) -> dict[K, list[SourceFrame]]:
    """The innermost of the functions that are inlined at each place comes first."""
    asked, tool = "\n".join(questions.values()).encode(), cross.tool(kernel.architecture, "addr2line")
    printed = commands.output([tool, "--addresses", "--functions", "--inlines", "--exe", elf], stdin=asked)
    answers = re.split(r"^0x[0-9a-f]+\n", printed, flags=re.M)[1:]
    found = (re.findall(r"^([^.\n]*).*\n([^?\n].*?):([1-9]\d*)", answer, re.M) for answer in answers)
    return {
        key: [SourceFrame(function, file, int(line)) for function, file, line in frames]
        for key, frames in zip(questions, found, strict=True)
        if frames
    }


def _look_up(kernel: Kernel, elf: Path, questions: Mapping[K, str]) -> dict[K, str]:
    """Code that a header has inlined gets the line of the file that called it."""
    found = _frames(kernel, elf, questions).items()
    own = {key: min(frames, key=lambda each: each.file.endswith(".h")) for key, frames in found}
    return {key: f"{frame.file}:{frame.line}" for key, frame in own.items()}


def lines_of(kernel: Kernel, symbols: Symbols, pcs: set[int]) -> dict[int, str]:
    places = {pc: symbol for pc in pcs if (symbol := symbols.at(pc))}
    lines: dict[int, str] = {}
    if kernel.vmlinux:
        slide = _slide(kernel, kernel.vmlinux, symbols)
        lines |= _look_up(kernel, kernel.vmlinux, {pc: hex(pc - slide) for pc, at in places.items() if not at.module})
    for name, module in modules_of(kernel):
        if inside := {pc: f"{at.label}+{pc - at.start:#x}" for pc, at in places.items() if at.module == name}:
            lines |= _look_up(kernel, module, inside)
    return lines


def source_frames(kernel: Kernel, places: Mapping[K, tuple[str, str, int]]) -> dict[K, list[SourceFrame]]:
    """For those that have debug information. A place is a module or "", a symbol, and an offset from that."""
    found: dict[K, list[SourceFrame]] = {}
    files = dict(modules_of(kernel))
    if kernel.vmlinux and "DEBUG_INFO" in (kernel.options or ()):
        files[""] = kernel.vmlinux
    for module in {module for module, _, _ in places.values()} & files.keys():
        if module and b".debug_line" not in files[module].read_bytes():
            continue
        linked = _linked(kernel, files[module])
        uses = Counter(label for label, _ in linked)
        starts = {label: int(address, 16) for label, address in linked}
        asked = {key: (at, by) for key, (of, at, by) in places.items() if of == module and uses[at] == 1}
        questions = {key: f"{at}+{by:#x}" if module else hex(starts[at] + by) for key, (at, by) in asked.items()}
        found |= _frames(kernel, files[module], questions)
    return found


def lines_of_frames(kernel: Kernel, texts: Iterable[str]) -> dict[str, str]:
    """For those of the texts that end as a frame of a call trace does, such as `e1000_put_txbuf+0x4a [e1000e]`."""
    # A return address lies just after its call.
    frames = {
        text: (found[1], int(found[2], 16) - (kernel.architecture.faulting_frame not in text), found[3])
        for text in texts
        if (found := FRAME.search(text))
    }
    lines: dict[str, str] = {}
    if frames and kernel.vmlinux and "DEBUG_INFO" in (kernel.options or ()):
        linked = _linked(kernel, kernel.vmlinux)
        uses = Counter(label for label, _ in linked)
        starts = {label: int(address, 16) for label, address in linked if uses[label] == 1}
        core = {text: hex(starts[at] + by) for text, (at, by, of) in frames.items() if not of and at in starts}
        lines |= _look_up(kernel, kernel.vmlinux, core)
    for name, module in modules_of(kernel):
        inside = {text: f"{at}+{by:#x}" for text, (at, by, of) in frames.items() if of == name and by >= 0}
        if inside and b".debug_line" in module.read_bytes():
            lines |= _look_up(kernel, module, inside)
    return lines
