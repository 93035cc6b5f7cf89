"""The adversary's class for each device model. A module that knows a ring format registers itself here."""

import importlib
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from dmagate.devices.adversary import Adversary
from dmagate.machine.tables import Device
from dmagate.machine.vm import Machine

A = TypeVar("A", bound=type[Adversary])
_KNOWN: dict[tuple[str, str], type[Adversary]] = {}


def serves(kind: str, model: str) -> Callable[[A], A]:
    """Use this class for each device of the kind whose table has this `model`."""

    def register(adversary: A) -> A:
        if _KNOWN.setdefault((kind, model), adversary) is not adversary:
            raise ValueError(f"two classes serve the {kind} model {model}")
        return adversary

    return register


def adversary_on(table: Device, machine: Machine, device_id: str) -> Adversary:
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        importlib.import_module(module.name)
    return (Adversary if table.kind == "other" else _KNOWN[table.kind, table.model])(machine, device_id)
