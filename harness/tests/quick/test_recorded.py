"""results/, and the pages and the picture that are made from it."""

import re

import bugs_page
import catalogue_page
import drivers_page
import kernels_page
import picture
import pytest
import record
import verdicts
from expected import differences
from helpers import cell, results_of

from dmagate.bench import rows
from dmagate.errors import UsageError
from dmagate.host import paths
from dmagate.results import store

DEBIAN = {"release": "6.12.9+deb12-amd64", "sha256": "0"}


def run_of(verdict="exposed", *more, kernel=DEBIAN, iommu="intel", **variants):
    return results_of(cell(verdict, *more, name="window.read", variants=variants, iommu=iommu), kernel=kernel)


@pytest.mark.parametrize(
    ("name", "tool"),
    [("bugs", bugs_page), ("catalogue", catalogue_page), ("drivers", drivers_page), ("kernel-verdicts", kernels_page)],
)
def test_a_generated_page_is_current(name, tool):
    assert (paths.ROOT / f"docs/{name}.md").read_text() == tool.page(), "run `make docs`"


def test_the_picture_is_current():
    assert picture.stamp() in picture.FILE.read_text(), "run `make docs`"


def test_results_holds_only_its_data_and_the_pictures_that_a_page_shows():
    pages = "".join(page.read_text() for page in (paths.ROOT / "README.md", *paths.ROOT.glob("docs/*.md")))
    held = {str(file.relative_to(record.FOLDER)) for file in record.FOLDER.rglob("*") if file.is_file()}
    assert held == {"verdicts.txt", "bench.json", "audit.json", *re.findall(r"!\[.*\]\(\S*results/(\S+)\)", pages)}
    assert verdicts.as_text(verdicts.load()) == verdicts.FILE.read_text()


def test_a_run_and_a_bench_are_recorded_whole(tmp_path, monkeypatch):
    bench, before = rows.load(record.FOLDER), verdicts.load()
    (tmp_path / "verdicts.txt").write_text(verdicts.FILE.read_text())
    monkeypatch.setattr(verdicts, "FILE", tmp_path / "verdicts.txt")
    monkeypatch.setattr(record, "FOLDER", tmp_path)
    store.save(found := run_of(user="exposed", kernel_page="n/a"), tmp_path / "out")
    rows.save(bench, tmp_path / "out")
    record.record(tmp_path / "out")
    place = verdicts.Place("6.12-amd64", "e1000e", "strict", "window.read")
    assert verdicts.load() == before | {place: verdicts.Entry(found.kernel.release, "exposed", {"kernel_page": "n/a"})}
    assert rows.load(tmp_path) == bench


def test_a_run_that_lacks_something_is_not_recorded():
    lacking = run_of(user="exposed", other="inconclusive")
    lacking.cells[0].variants["other"].lacks = "canary-module"
    for found in (lacking, run_of().model_copy(update={"complete": False})):
        with pytest.raises(UsageError, match="be recorded"):
            verdicts.entries_of(found)


@pytest.mark.parametrize(
    ("found", "said"),
    [
        (run_of(a="exposed", b="blocked"), ""),
        (run_of(a="exposed", b="blocked", kernel=DEBIAN | {"release": "6.12.10+deb12-amd64"}), ""),
        (run_of("blocked", a="blocked", b="blocked"), "is blocked, not exposed"),
        (run_of(a="exposed", b="exposed"), "b is exposed, not blocked"),
        (run_of(a="exposed", b="blocked", c="inconclusive"), "c is inconclusive"),
        (run_of(a="exposed"), "has no variant b"),
        (run_of("blocked", iommu="amd"), "is blocked, not exposed"),
        (run_of(iommu="viommu"), "not n/a"),
    ],
    ids=range(8),
)
def test_a_run_that_differs_from_the_table_is_noticed(found, said):
    wrong = "\n".join(differences(found, verdicts.entries_of(run_of(a="exposed", b="blocked"))))
    assert said in wrong if said else not wrong


def test_a_kernel_that_is_recorded_only_under_strict_is_held_to_6_12_elsewhere():
    table = verdicts.entries_of(run_of("blocked")) | verdicts.entries_of(run_of("exposed", "deferred"))
    later = run_of("blocked", "deferred", kernel=(kernel := DEBIAN | {"release": "7.1.2+deb13-amd64"}))
    with pytest.raises(AssertionError, match="is not recorded"):
        list(differences(later, table))
    assert list(differences(later, table | verdicts.entries_of(run_of("blocked", kernel=kernel))))
