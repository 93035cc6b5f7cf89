"""From the blocks that ran to results.json and the gate, on a module that is compiled here and never loaded."""

import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import cell, results_of

from dmagate.builds import elf
from dmagate.cell import patched
from dmagate.cell.coverage import Coverage
from dmagate.gate.rules import judge
from dmagate.guest.coverage import CALLEES, Sample
from dmagate.guest.extents import Function, functions_of
from dmagate.guest.symbols import Symbols
from dmagate.kernels.kernel import Kernel
from dmagate.machine.code import UNITS
from dmagate.reports import ci, html, runs
from dmagate.results import store
from dmagate.results.coverage import Change, Covered, Fate, Tally
from dmagate.sources.diffs import Diff, Edit

FILE = "drivers/net/ethernet/intel/e1000/e1000_main.c"
SOURCE = """\
void dma_unmap_page_attrs(int), work(int);

static inline __attribute__((always_inline)) void always(void)
{
	work(1);
}

static inline __attribute__((always_inline)) void rarely(void)
{
	dma_unmap_page_attrs(2);
}

static inline __attribute__((always_inline)) void of_idle(void)
{
	work(3);
}

void busy(int failed)
{
	always();
	if (failed)
		rarely();
}

void idle(void)
{
	of_idle();
}
"""
LINES = SOURCE.split("\n")
KERNEL = Kernel(Path("image"), "6.12.0", "0" * 64, None)


def compiled(folder, *flags):
    """The coverage of a guest in which `busy` ran up to its branch."""
    (source := folder / "tree" / FILE).parent.mkdir(parents=True)
    source.write_text(SOURCE)
    subprocess.run(["gcc", "-c", *flags, source, "-o", module := folder / "e1000.ko"], check=True)
    listed = subprocess.check_output(["nm", "--portability", "--defined-only", module], text=True)
    symbols = re.findall(r"(\w+) T (\w+) (\w+)", listed)
    functions = [Function("e1000", "e1000", name, int(at, 16), int(size, 16), "") for name, at, size in symbols]
    [(caller, at, callee)] = elf.references(module, CALLEES)
    assert (caller, functions[0].offset) == ("busy", 0)
    call = at - 1  # which follows five bytes that load its argument
    found = Coverage(replace(KERNEL, modules=folder))
    found.add(Sample(functions=functions, blocks={"e1000": [(0, call - 5)]}, calls={"e1000": {call: callee}}))
    return found


def changes(coverage, *texts, file=FILE, owner=None):
    edits = [Edit(owner, LINES.index(f"\t{text}") + 1, f"\t{text}") for text in texts]
    return list(patched.changes(patched.Diffed(Diff({file: edits}), [UNITS["e1000"]]), coverage))


EACH = "work(1);", "dma_unmap_page_attrs(2);", "work(3);", "always();", "\trarely();", "of_idle();"


def test_what_did_not_run_is_listed_by_the_drivers_own_line(tmp_path):
    unit = compiled(tmp_path, "-g").by_unit()["e1000"]
    assert (unit.functions.ran, unit.functions.not_run, unit.calls.ran) == (["busy"], ["idle"], [])
    assert unit.lines == {"idle": f"{FILE}:26", unit.calls.not_run[0]: f"{FILE}:10"}
    judgement = judge(results_of(cell("blocked", variants={"a": "blocked"}), coverage={"e1000": unit.model_dump()}))
    assert f"{FILE}:26 idle" in html.page(judgement)
    assert "1 of 2 functions ran (driver 1 of 2), and 0 of 1 DMA calls" in ci.markdown(runs.report(judgement))


def test_debug_information_tells_of_inlined_functions_and_of_lines(tmp_path):
    found = {each.function: each for each in changes(compiled(tmp_path, "-g"), *EACH)}
    assert {name for name, each in found.items() if each.fate is Fate.RAN} == {"always", "busy"}
    assert {name for name, each in found.items() if each.fate is Fate.NEVER_RAN} == {"rarely", "of_idle", "idle"}
    assert (found["busy"].lines_ran, found["busy"].lines_not_run) == ([20], [22])


def test_built_in_code_has_its_lines_from_vmlinux(tmp_path):
    functions = [each._replace(module="") for each in compiled(tmp_path, "-g").functions]
    link = [
        "ld",
        "--unresolved-symbols=ignore-all",
        "--entry=busy",
        "--defsym=_stext=busy",
        "e1000.ko",
        "-o",
        "vmlinux",
    ]
    subprocess.run(link, cwd=tmp_path, check=True)
    coverage = Coverage(replace(KERNEL, vmlinux=tmp_path / "vmlinux", options={"DEBUG_INFO": "y"}))
    coverage.add(Sample(functions=functions, blocks={"": [(0, 1)]}, calls={"": {}}))
    assert coverage.by_unit()["e1000"].lines == {"idle": f"{FILE}:26"}


def test_the_source_tells_of_an_inlined_function_only_what_follows_from_its_callers(tmp_path, monkeypatch):
    coverage = compiled(tmp_path)
    monkeypatch.chdir(tmp_path / "tree")
    fates = {each.function: each.fate for each in changes(coverage, *EACH[:3])}
    assert fates == {"always": Fate.RAN, "rarely": Fate.UNKNOWN, "of_idle": Fate.NEVER_RAN}


@pytest.mark.parametrize(
    ("file", "owner", "fate"),
    [
        (FILE, "busy", Fate.RAN),
        (f"linux/{FILE}", "idle", Fate.NEVER_RAN),
        ("src/main.c", "idle", Fate.NEVER_RAN),  # a driver outside the tree
        (FILE, "always", Fate.UNKNOWN),
        (FILE, None, Fate.UNKNOWN),
        (FILE, "", Fate.NO_FUNCTION),
        ("drivers/net/ethernet/intel/e1000e/netdev.c", "idle", Fate.NOT_TESTED),
        ("Documentation/e1000.rst", "", Fate.NOT_TESTED),
    ],
)
def test_with_symbols_alone_only_a_function_that_has_one_can_have_run(tmp_path, file, owner, fate):
    assert [each.fate for each in changes(compiled(tmp_path), "work(1);", file=file, owner=owner)] == [fate]


def test_a_build_whose_source_lacks_the_patch_proves_nothing(tmp_path):
    (source := tmp_path / "source" / FILE).parent.mkdir(parents=True)
    source.write_text(SOURCE.replace("always();", "work(0);"))
    coverage = Coverage(replace(KERNEL, vmlinux=tmp_path / "vmlinux"))
    coverage.add(Sample(functions=[Function("e1000", "", "busy", 0, 9, FILE)], blocks={"": [(0, 9)]}, calls={"": {}}))
    [change] = changes(coverage, "always();", owner="busy")
    assert change.fate is Fate.UNKNOWN and "does not have the patch" in change.why


def test_built_in_drivers_with_like_names_are_told_apart():
    e1000 = ["e1000_open", "skb_put", "e1000_clean", "e1000_check_options"]
    e1000e = ["e1000_clean", "netif_stop_queue", "e1000e_open", "e1000_probe"]
    labels = ["_stext", "loopback_xmit", *e1000, *e1000e, "igb_open", "_etext", "e1000_init_module"]
    symbols = Symbols("\n".join(f"{0xFFFFFFFF81000000 + 16 * at:x} t {label}" for at, label in enumerate(labels)))
    for name, expected in (("e1000", e1000), ("e1000e", e1000e), ("vmxnet3", [])):
        found = sorted(functions_of([UNITS[name]], symbols, KERNEL), key=lambda each: each.offset)
        assert [each.label for each in found] == expected


def shard(number, ran, verdict="blocked"):
    cells = [cell(verdict, name=f"a.{name}", variants={"one": verdict}) for name in "bc"]
    unit = Covered(role="driver", functions=Tally.of(ran, "fg"), calls=Tally(), lines=dict.fromkeys("fg", "a.c:1"))
    diff = [Change(file="a.c", function=name, fate=Fate.RAN if name in ran else Fate.NEVER_RAN) for name in "fg"]
    more = {"coverage": {"e1000": unit.model_dump()}, "diff": [each.model_dump() for each in diff]}
    plan = {"cells": [each.id for each in cells], "applicable": 2, "shards": 2}
    return Path(str(number)), results_of(cells[number - 1], plan=plan, shard=number, **more)


def test_shards_add_up_and_only_their_sum_is_held_to_the_patch(tmp_path):
    assert judge(shard(1, "f")[1]).exit == 0
    whole = store.merge([shard(1, "f"), shard(2, "g")])
    assert judge(whole).exit == 0 and whole.coverage["e1000"].functions == Tally(ran=["f", "g"])
    store.save(store.merge([shard(1, "f"), shard(2, "f")]), tmp_path)
    judgement = judge(store.load(tmp_path))
    assert (judgement.exit, judgement.problems) == (3, ["the patch changes g in a.c, which never ran"])
    assert judge(store.merge([shard(1, "f"), shard(2, "f", "exposed")])).exit == 1
