"""Asks QEMU which of the tested code a guest has run."""

import base64
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import BaseModel

from dmagate.guest import dma_api
from dmagate.guest.extents import Function, functions_of
from dmagate.guest.symbols import Symbols
from dmagate.machine import code
from dmagate.machine.vm import Machine

PAGE = 4096  # as `observer-coverage` counts them
LOOKS = 20  # for a moment at which the guest is in the kernel
SYNCS = ("dma_sync_single_for_cpu", "dma_sync_single_for_device", "dma_sync_sg_for_cpu", "dma_sync_sg_for_device")
OTHERS = (*SYNCS, *(f"__{name}" for name in SYNCS), "dma_pool_alloc", "dma_pool_free")
CALLEES = (*dma_api.MAPS, *dma_api.UNMAPS, *dma_api.UNLINKS, *OTHERS)


class Sample(BaseModel):
    """What one guest has run. Its offsets are as in `Function`, so that they hold for every boot of the kernel."""

    functions: list[Function]
    blocks: dict[str, list[tuple[int, int]]]  # by module: the offset and size of each
    calls: dict[str, dict[int, str]]  # by module and offset: the DMA API's function that is called there


@contextmanager
def _paused(machine: Machine) -> Iterator[None]:
    """The agent is not asked, since the guest may be hung, or be held at a stop point."""
    if running := machine.monitor.command("query-status")["running"]:
        machine.debugger.interrupt()
    yield
    if running:
        machine.debugger.resume()


class Sampler:
    """For the guests of one kernel."""

    def __init__(self) -> None:
        self._functions: dict[tuple[object, ...], list[Function]] = {}

    def _ask(self, machine: Machine, pages: dict[str, set[int]], callees: list[int]) -> dict[str, Any]:
        """The page tables of user space may lack the kernel, and then no block is found."""
        for _ in range(LOOKS):
            with _paused(machine):
                answers = {
                    module: machine.monitor.command("observer-coverage", addresses=list(each), callees=callees)
                    for module, each in pages.items()
                }
            if any(each["blocks"] for each in answers.values()):
                break
        return answers

    def sample(self, machine: Machine, symbols: Symbols) -> Sample:
        units, bases = code.tested_by(machine.spec), symbols.bases
        key = *units, *(module in bases for unit in units for module in unit.modules)
        if key not in self._functions:
            self._functions[key] = list(functions_of(units, symbols, machine.spec.kernel))
        pages: dict[str, set[int]] = {}
        for each in self._functions[key]:
            start = bases[each.module] + each.offset
            pages.setdefault(each.module, set()).update(range(start // PAGE * PAGE, start + each.size, PAGE))
        callees = {entry: name for name in CALLEES for entry in symbols.entries_of(name)}
        found = Sample.model_construct(functions=self._functions[key], blocks={}, calls={})
        for module, answer in self._ask(machine, pages, list(callees)).items():
            blocks, base = struct.iter_unpack("=2Q", base64.b64decode(answer["blocks"])), bases[module]
            found.blocks[module] = [(address - base, size) for address, size in blocks]
            found.calls[module] = {site["address"] - base: callees[site["target"]] for site in answer["sites"]}
        return found
