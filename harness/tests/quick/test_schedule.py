"""The order and the division of a run's cells, and what lets one be judged from another."""

import os
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmagate.cell import schedule
from dmagate.cell.facts import CellFacts, Ending, GuestFacts, Readback
from dmagate.cell.plan import CellKey, cells_of
from dmagate.cell.record import Record
from dmagate.cell.twins import Twins
from dmagate.cell.work import Task, Workers
from dmagate.errors import UsageError
from dmagate.host import cache, paths
from dmagate.machine import translations
from dmagate.machine.tables import BUILT_IN, PROTECTIONS
from dmagate.scenarios import catalogue

SCENARIOS = catalogue.load()
KEYS = cells_of(list(SCENARIOS), list(PROTECTIONS), ["e1000e", "nvme"], ["intel"], BUILT_IN)
TASKS = [Task(key, None, "") for key in KEYS]


def ordered(tasks=TASKS, *, hasty=False):
    return schedule.in_order(tasks, SCENARIOS, BUILT_IN, hasty)


def parts_of(tasks):
    parts = {}
    for task in tasks:
        parts.setdefault(task.boot, []).append(task)
    return list(parts.values())


@given(st.randoms(use_true_random=True), st.integers(1, 200), st.booleans())
def test_each_cell_runs_once_and_a_part_keeps_its_order(random, workers, hasty):
    tasks = ordered(chosen := random.sample(TASKS, random.randrange(120)), hasty=hasty)
    parts = parts_of(divided := schedule.divided(tasks, workers))
    assert len(divided) == len(chosen) and set(divided) == set(chosen)
    assert [task for part in parts for task in part] == divided
    assert all(part == sorted(part, key=tasks.index) and len({each.key.boot for each in part}) == 1 for part in parts)


def test_what_can_fail_comes_first():
    protections = list(dict.fromkeys(task.key.protection for task in ordered()))
    assert (protections[:2], protections[-1]) == (["strict", "hardened"], "off")
    names = [task.key.scenario for task in parts_of(ordered(hasty=True))[0]]
    assert names.index("sweep.window") < names.index("reach.idle") and names[-1] == "driver.values"


def test_a_boot_is_split_only_for_a_worker_that_would_idle():
    boots = len(parts_of(ordered()))
    assert [len(parts_of(schedule.divided(ordered(), workers))) for workers in (1, 8)] == [boots, boots]
    parts = parts_of(schedule.divided(ordered(), 64))
    assert len(parts) > 3 * boots and {part[0].key.scenario for part in parts[:boots]} == {"driver.values"}
    assert Workers(2, ["3*ssh=a", "ssh=4b"]).count == 6


def seen(protection, scenario, mode="deferred", **facts):
    guest = GuestFacts(readback=Readback(mode=mode, problem="", found={}), checked=True, ending=Ending.CHECKED)
    return Record(CellKey(scenario, protection, "nvme", "intel"), CellFacts(variants={}, guests=(guest,), **facts))


@pytest.mark.parametrize(
    ("first", "twin", "shares"),
    [
        ({}, {}, True),
        ({"mode": "strict"}, {}, False),
        ({"stray_report": "BUG"}, {}, False),
        ({}, {"failure": "the guest hung"}, False),
    ],
)
def test_only_a_guest_that_is_found_alike_shares(first, twin, shares):
    own, other = seen("as-shipped", "a", **first), seen("deferred", "b", **twin)
    keys = [seen("deferred", "a").key, other.key, own.key, *(seen("as-shipped", name).key for name in "bc")]
    twins = Twins([Task(key, None, "") for key in keys])
    twins.note(own)
    twins.note(other)
    [(task, record)] = twins.shared()
    assert task.key.id == "b.as-shipped.nvme.intel" and bool(record) == shares
    assert not record or (record.key, record.facts.shared_from) == (task.key, other.key.id)


def test_no_change_to_the_reference_kernel_can_tell_as_shipped_from_deferred():
    """These are all that the arguments of `deferred` leave behind. If a patch needs one, `TWINS` has to go."""
    telling = re.compile(rb"command_line|iommu_cmd_line|intel_iommu_sm|dmar_disabled|no_platform_optin")
    assert [file for file in cache.files_in(paths.GUEST_KERNEL) if telling.search(file.read_bytes())] == []


@pytest.mark.parametrize("content", [b"", b"short", "full"])
def test_an_unusable_file_of_translations_is_replaced(tmp_path, monkeypatch, content):
    monkeypatch.setattr(translations, "path", lambda: tmp_path / "file")
    monkeypatch.setattr(translations, "SIZE", 4096)
    monkeypatch.setattr(translations, "NEARLY_FULL", 3000)
    monkeypatch.delenv(translations.VARIABLE, raising=False)
    translations.path().write_bytes((3000).to_bytes(4096, "little") if content == "full" else content)
    with os.fdopen(translations.opened(), "rb") as file:
        assert file.read() == bytes(4096) == translations.path().read_bytes()


def test_translations_are_not_shared_where_they_cannot_be(tmp_path, monkeypatch):
    (tmp_path / "cache").touch()
    monkeypatch.setenv("DMAGATE_CACHE", str(tmp_path / "cache"))
    assert translations.opened() is None
    monkeypatch.setenv(translations.VARIABLE, "maybe")
    with pytest.raises(UsageError, match="takes on, off, check"):
        translations.opened()
