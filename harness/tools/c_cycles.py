"""Fails if the C files of one program depend on each other in a circle.

A file depends on another if it names a function or variable that the other defines and does not keep static.
The files are not compiled: the styles of Linux and QEMU both begin a definition in the first column.
"""

import graphlib
import itertools
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from dmagate.host import paths
from dmagate.sources.changes import CHANGES

COMMENT_OR_LITERAL = re.compile(r"""/\*.*?\*/|//[^\n]*|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S)
TYPE = r"^(?P<type>(?:\w+[\s*]+)+)"
FUNCTION = re.compile(TYPE + r"(?P<name>\w+)\([^;{}]*\)\s*\{", re.M)
VARIABLES = re.compile(TYPE + r"(?P<name>\w+(?:\[[^\]]*\])*(?:,[\s*]*\w+(?:\[[^\]]*\])*)*)(?: __\w+)*\s*[=;]", re.M)
NAME = re.compile(r"(?<!\.)(?<!->)(?<!enum )(?<!struct )\b\w+")  # not a member, nor a tag


def programs() -> list[list[Path]]:
    """The files that are linked together."""
    qemu, canary = CHANGES["qemu"].overlay, paths.GUEST_KERNEL / "canary"
    folders = (qemu / "hw", qemu / "contrib/plugins/dmagate", paths.MALICIOUS_NIC / "vfio-user", canary)
    kernels = (CHANGES["linux"], CHANGES["mainline"])
    return [
        *(sorted(folder.rglob("*.c")) for folder in folders),
        *([each.place_of(name) for name in each.new_files if name.suffix == ".c"] for each in kernels),
    ]


def uses(files: Iterable[Path]) -> dict[Path, dict[Path, set[str]]]:
    """For each file, the names that it takes from each other file."""
    offered, taken = {}, {}
    for file in files:
        code = COMMENT_OR_LITERAL.sub(" ", file.read_text())
        defined = {
            name: set(each["type"].split())
            for each in (*FUNCTION.finditer(code), *VARIABLES.finditer(code))
            for name in re.findall(r"\w+", re.sub(r"\[.*?\]", "", each["name"]))
            if not each["type"].startswith("extern")
        }
        offered[file] = {name for name, words in defined.items() if not words & {"static", "typedef"}}
        taken[file] = set(NAME.findall(code)) - set(defined)
    return {user: {file: names for file in offered if (names := taken[user] & offered[file])} for user in taken}


def cycle(files: Iterable[Path]) -> list[str]:
    """The steps of one cycle, if there is any."""
    graph = uses(files)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        steps = itertools.pairwise(reversed(error.args[1]))
        return [f"{user} uses {', '.join(sorted(graph[user][file]))} of {file.name}" for user, file in steps]
    return []


if __name__ == "__main__":
    cycles = dict.fromkeys("\n  ".join(steps) for steps in map(cycle, programs()) if steps)
    sys.exit("\n".join(f"C files depend on each other in a circle:\n  {each}" for each in cycles) or 0)
