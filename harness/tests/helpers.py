import json
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dmagate.architectures import ARM64
from dmagate.builds import linux
from dmagate.builds.tree import build_tree
from dmagate.host import cache, commands
from dmagate.results import migration
from dmagate.results.model import Cell, Results
from dmagate.sources import debian, origin
from dmagate.sources.changes import CHANGES

# False values take long, and do the same under each stock protection.
VALUES_ONCE = "strict or not driver.values"
DEBIAN = {"6.1": r"linux-image-6\.1\.0-[0-9]+-amd64", "6.12": r"linux-image-6\.12\.[0-9]+\+deb12-amd64"}
BACKPORTS = "trixie-backports"


@dataclass
class Ran:
    code: int
    stdout: str
    stderr: str
    out: Path
    seconds: float | None = None  # of CPU time, if it was measured

    @property
    def results(self):
        return json.loads((self.out / "results.json").read_text())

    @property
    def cells(self):
        return {cell["id"]: cell for cell in self.results["cells"]}

    @property
    def verdicts(self):
        return {name: cell["verdict"] for name, cell in self.cells.items()}

    @property
    def cell(self):
        [only] = self.cells.values()
        return only

    def exits(self, code):
        assert self.code == code, self.stdout[-3000:] + self.stderr[-3000:]
        assert "Traceback" not in self.stderr, self.stderr[-6000:]
        return self


class Dmagate:
    """Runs the command as a user would, in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder

    def start(self, words, *more, env=None, **options):
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = [sys.executable, "-m", "dmagate", *words.split(), *map(str, more)]
        environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
        return subprocess.Popen(command, cwd=self.folder, env=environment, errors="replace", **options)

    def finish(self, process, typed=None):
        stdout, stderr = process.communicate(typed, timeout=3000)
        return Ran(process.returncode, stdout, stderr, self.folder / "dmagate-out")

    def __call__(self, words, *more, **options):
        return self.finish(self.start(words, *more, **options))


def cell(verdict, protection="strict", weakness="window", name="a.b", variants=None, **more):
    return Cell(
        **{"id": f"{name}.{protection}.e1000e.intel", "scenario": name, "weakness": weakness, "reason": "because"}
        | {"protection": protection, "device": "e1000e", "iommu": "intel", "verdict": verdict}
        | {"variants": {key: {"verdict": value} for key, value in (variants or {}).items()}}
        | more
    )


def results_of(*cells, **more):
    """As a file with these fields is loaded."""
    fields = {"format": 1, "complete": True, "seed": 0, "accel": "tcg", "qemu": "11.1.4"}
    fields |= {"kernel": {"release": "6.12", "sha256": "0" * 64}, "cells": [each.model_dump() for each in cells]}
    return migration.opened(Results, fields | more)


def debian_package(pattern, suite=None):
    folder = cache.entry("test-packages", cache.key(pattern), lambda to: debian.download(pattern, to, suite))
    return next(folder.glob("*.deb"))


def debian_kernel(series, *, headers=False, flavour="amd64"):
    """The packages of Debian's newest kernel of a series. For `newest`, that is of any series."""
    if series in DEBIAN:
        suite, first = None, debian_package(DEBIAN[series].replace("amd64", flavour))
    else:
        number = r"[0-9]+\.[0-9]+" if series == "newest" else re.escape(series)
        suite, first = BACKPORTS, debian_package(rf"linux-binary-{number}\.[0-9]+\+deb[0-9]+-{flavour}", BACKPORTS)
    abi = first.name.partition("_")[0].split("-", 2)[2].removesuffix(f"-{flavour}")
    names = [f"linux-{part}-{abi}-{flavour}" for part in ("modules", "base") if suite]
    if headers:
        names += [f"linux-headers-{abi}-{flavour}", f"linux-headers-{abi}-common"]
        names.append(f"linux-kbuild-{series if series == '6.1' else abi}")
    return [first, *(debian_package(name.replace("+", r"\+").replace(".", r"\."), suite) for name in names)]


def debian_arm64(flavour="arm64"):
    """The package of Debian's 6.12."""
    pattern = rf"linux-image-6\.12\.[0-9]+\+deb12-{flavour}"
    key = cache.key(pattern)
    folder = cache.entry("test-packages", key, lambda to: debian.download(pattern, to, None, ARM64))
    return list(folder.glob("*.deb"))


def as_options(*parts):
    return [word for part in parts for word in ("--kernel", part)]


WAIVER = '[[waiver]]\ncell = "*"\nlacks = "{}"\nreason = "known"\n'


@contextmanager
def busy_host():
    hogs = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(commands.cores())]
    try:
        yield
    finally:
        for hog in hogs:
            hog.kill()
            hog.wait()


def build_folder(flavour, fragment, *variables):
    """Build `tinyconfig` and a fragment as a user would, and return the folder."""
    with build_tree(origin.find("linux"), CHANGES["linux"], flavour) as building:
        make = [
            "make",
            "-C",
            building.tree,
            f"O={building.objects}",
            f"-j{commands.cores()}",
            *linux.IDENTITY,
            *variables,
        ]
        building.run("configuring Linux", [*make, "tinyconfig"])
        (building.objects / "fragment").write_text(fragment)
        merge = [building.tree / "scripts/kconfig/merge_config.sh", "-m", ".config", "fragment"]
        commands.output(merge, cwd=building.objects)
        building.run("merging the config fragments", [*make, "olddefconfig"])
        modular = "MODULES" in linux.options_in(building.objects / ".config")
        building.run("building Linux", [*make, "bzImage", *["modules"] * modular])
        return building.objects
