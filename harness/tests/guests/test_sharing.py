"""What boots and cells share changes no result."""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest
from expected import assert_as_recorded
from helpers import as_options
from stack import booted

from dmagate.builds import initramfs
from dmagate.cell import guests
from dmagate.machine import translations

CELL = "run -p strict -d nvme -k sweep.pool"
TWINS = "run -p deferred,as-shipped -d nvme -k", "sweep.unmapped or sweep.boundary or memory.unmapped"


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(translations, "path", lambda: tmp_path / "translations")
    monkeypatch.delenv(translations.VARIABLE, raising=False)
    return tmp_path / "translations"


def used(store):
    with store.open("rb") as file:
        return int.from_bytes(file.read(8), "little")


def ran_of_the_driver(ran):
    return ran.results["coverage"]["nvme"]["functions"]["ran"]


def test_a_stored_block_is_its_translation_and_counts_as_run(command, reference, store, monkeypatch):
    first = ran_of_the_driver(command(CELL).exits(0))
    filled = used(store)
    assert "nvme_probe" in first and ran_of_the_driver(command(CELL).exits(0)) == first
    assert filled > 10 << 20 and used(store) < 1.1 * filled
    monkeypatch.setenv(translations.VARIABLE, "check")
    assert_as_recorded(command(CELL).exits(0))


def test_a_damaged_file_of_translations_does_no_harm(command, reference, store):
    command(CELL).exits(0)
    random, size = Random(38), used(store)
    with store.open("r+b") as file:
        for _ in range(size // 2000):  # nearly one record in three
            os.pwrite(file.fileno(), random.randbytes(4), random.randrange(8, size))
    assert_as_recorded(command(CELL).exits(0))
    assert used(store) > 1.1 * size


def test_string_instructions_do_what_a_loop_does(reference, tmp_path):
    source = Path(__file__).parents[1] / "strings.c"
    subprocess.run(["gcc", "-O2", "-static", "-o", tmp_path / "strings", source], check=True)
    root = initramfs.build({"bin/rep": tmp_path / "strings"})
    with booted(replace(reference.spec("off", "nvme", "none"), initramfs=root)) as machine:
        assert re.fullmatch(r"all agree, and \d\d+ faulted\n", machine.agent.shell("rep"))


def shared(ran):
    return {name: cell["shared_from"] for name, cell in ran.cells.items() if cell["shared_from"]}


def test_as_shipped_is_judged_from_deferred_and_says_so(command, reference):
    ran = command(*TWINS).exits(0)
    assert_as_recorded(ran)
    names = ("sweep.boundary", "memory.unmapped")
    assert shared(ran) == {f"{name}.as-shipped.nvme.intel": f"{name}.deferred.nvme.intel" for name in names}
    assert "2 of the cells were judged from the trials of" in ran.stdout
    causes = {
        name: [each["id"] for each in ran.results["causes"] if each["protection"] == name]
        for name in ("deferred", "as-shipped")
    }
    assert causes["deferred"] == causes["as-shipped"] != []


def test_a_users_kernel_shares_no_trials(command, reference):
    folder = reference.kernel.image.parent
    assert shared(command(*TWINS, *as_options(folder / "bzImage", folder / "config")).exits(0)) == {}


def test_a_default_that_is_not_deferred_gets_trials_of_its_own(command, reference, inject):
    def passing_through(real, cache, spec):
        return real(cache, replace(spec, append="iommu.passthrough=1") if spec.protection.as_found else spec)

    inject(guests.GuestCache, "boot", passing_through)
    ran = command(*TWINS).exits(1)
    assert shared(ran) == {} and ran.cells["sweep.boundary.as-shipped.nvme.intel"]["mode"] == "off"
