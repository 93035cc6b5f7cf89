"""Keeps a kernel's symbols in the cache, since printing them all takes a guest about as long as its boot.

KASLR moves the kernel and each module as a whole. So symbols are kept as offsets, and each boot is asked only where
those parts begin.
"""

import functools
import json
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from dmagate.errors import SetupError
from dmagate.guest.symbols import CODE, Symbols, at_addresses
from dmagate.host import cache
from dmagate.machine.agent import Call, Out, Sys
from dmagate.machine.vm import Machine

KIND, FILE = "symbols", "symbols.json"
SAMPLE_AT, SAMPLE_SIZE = 32 << 10, 512  # past the per-CPU variables, which do not move
MODULE = re.compile(r"^(\S+) .* Live 0x([0-9a-f]+)", re.M)
GENERATED = ("bpf", "__builtin__")  # kallsyms lists these as modules


def _sample(machine: Machine) -> list[tuple[int, str]]:
    """A few of the kernel's own functions."""
    if (fd := machine.agent.call(Sys.OPEN, "/proc/kallsyms", os.O_RDONLY, may_fail=True)) < 0:
        return []
    read = Call(Sys.PREAD, fd, Out(SAMPLE_SIZE, trimmed=True), SAMPLE_SIZE, SAMPLE_AT)
    text = machine.agent.run(read, Call(Sys.CLOSE, fd))[0].buffers[0].decode(errors="replace")
    return [(int(address, 16), label) for address, label, _ in CODE.findall(text)]


@functools.lru_cache(2)  # before the modules, and with them
def _load(file: Path, bases: frozenset[tuple[str, int]]) -> Symbols:
    base = dict(bases)
    return at_addresses((base[module] + at, label, module) for at, label, module in json.loads(file.read_text()))


def _store(symbols: Symbols, bases: Mapping[str, int], folder: Path) -> None:
    lasting = [each for each in symbols.all if not each.module.startswith(GENERATED)]
    if not all(bases.get(each.module) for each in lasting):
        raise SetupError("the guest does not tell where all its modules lie")
    (folder / FILE).write_text(json.dumps([(s.start - bases[s.module], s.label, s.module) for s in lasting]))


def cached(machine: Machine, read: Callable[[], Symbols]) -> Symbols:
    """`read` asks the guest. It is called if this kernel has not yet been seen with these modules."""
    if not (sample := _sample(machine)):
        return read()
    modules = MODULE.findall(machine.agent.read_file("/proc/modules") or "")
    bases = {"": sample[0][0]} | {name: int(address, 16) for name, address in modules}
    spec, shape = machine.spec, [(address - bases[""], label) for address, label in sample]
    name = cache.key(spec.kernel.sha256, spec.initramfs.parent.name * bool(modules), repr(shape), *sorted(bases))

    read = functools.cache(read)
    if not (cache.root() / KIND / name).is_dir():
        read()  # before the entry is locked, so that no other worker waits for this guest
    try:
        folder = cache.entry(KIND, name, lambda to: _store(read(), bases, to))
    except (SetupError, OSError):  # such as a cache that cannot be written
        return read()
    return _load(folder / FILE, frozenset(bases.items()))
