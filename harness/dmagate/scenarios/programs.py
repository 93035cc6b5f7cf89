"""Puts the programs that scenarios bring along into the guest."""

import os
from collections.abc import Iterable
from pathlib import Path

from dmagate.architectures import X86_64, Architecture
from dmagate.builds import elf
from dmagate.builds.initramfs import libraries_for
from dmagate.errors import SetupError, UsageError
from dmagate.host import commands
from dmagate.scenarios.definition import Scenario

FOLDER = "programs"


def _find(scenario: Scenario, name: str) -> Path:
    beside = scenario.file.parent / name
    found = beside if beside.exists() or "/" in name else Path(commands.find(name) or beside)
    if not found.is_file():
        raise UsageError(f"{scenario.where()}: the program {name} is neither beside this file nor on the PATH")
    if not os.access(found, os.R_OK | os.X_OK):
        raise UsageError(f"{scenario.where()}: {found} is not executable")
    return found


def why_not(scenario: Scenario, architecture: Architecture) -> str:
    """A script runs in any guest, and a compiled program in only some."""
    for name in scenario.programs:
        if not architecture.native and elf.machine_of(_find(scenario, name)) not in (None, architecture.elf_machine):
            return f"its program {name} is not built for {architecture.name}"
    return ""


def files_of(scenarios: Iterable[Scenario], architecture: Architecture = X86_64) -> dict[str, Path]:
    """By their paths in the guest, with their libraries."""
    files: dict[str, Path] = {}
    for scenario in (each for each in scenarios if not why_not(each, architecture)):
        for program in (_find(scenario, name) for name in scenario.programs):
            if not files.setdefault(f"{FOLDER}/{program.name}", program).samefile(program):
                raise UsageError(f"{scenario.where()}: another scenario has another program named {program.name}")
            try:
                files |= libraries_for(program, architecture)
            except SetupError as error:
                raise UsageError(f"{scenario.where()}: {error}") from error
    return files
