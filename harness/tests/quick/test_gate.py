from datetime import date

import pytest
from helpers import cell, results_of
from hypothesis import given
from hypothesis import strategies as st

from dmagate.gate import criteria, rules
from dmagate.gate.cases import Status
from dmagate.results.model import RecordedWaiver as Waiver
from dmagate.results.model import Verdict, shard_of

ANY = [Waiver(cell="*", reason="known")]
OTHER = cell("blocked", name="c.d", in_force=True)


def judge(results, baseline=None, **more):
    return rules.judge(results.model_copy(update={"terms": criteria.of(results, baseline, **more)}))


def code(now, before=None, **more):
    return judge(results_of(now), results_of(before) if before else None, **more).exit


@pytest.mark.parametrize(
    ("protection", "claimed"),
    [
        ("off", ""),
        ("deferred", "unmapped rights"),
        ("strict", "unmapped rights window"),
        ("untrusted", "unmapped rights window subpage"),
        ("shadow", "unmapped rights window subpage stale"),
        ("damn", "unmapped rights window subpage stale"),
        ("hardened", "unmapped rights window subpage stale pool driver"),
        ("as-shipped", "unmapped rights"),
    ],
)
def test_exposure_fails_only_where_it_is_claimed(protection, claimed):
    weaknesses = ["unmapped", "rights", "window", "subpage", "stale", "pool", "driver"]
    assert [name for name in weaknesses if code(cell("exposed", protection, name)) == 1] == claimed.split()


def test_as_shipped_claims_what_was_found_and_never_less_than_deferred():
    assert code(cell("exposed", "as-shipped", mode="strict")) == 1
    assert code(cell("exposed", "as-shipped", mode="deferred")) == 0
    assert code(cell("exposed", "as-shipped", "unmapped", mode="off")) == 1


def test_a_baseline_works_by_variant():
    before = cell("exposed", "deferred", variants={"small": "blocked", "big": "exposed"})
    assert code(before, before) == 0
    assert code(cell("exposed", "deferred", variants={"small": "exposed", "big": "exposed"}), before) == 1
    assert code(cell("exposed", "deferred", variants={"small": "inconclusive", "big": "exposed"}), before) == 3


def test_a_baseline_excuses_only_the_variants_that_it_has_as_exposed():
    before = cell("exposed", variants={"old": "exposed", "skipped": "n/a"})
    assert code(before, before) == 0
    for name in ("new", "skipped"):
        assert code(cell("exposed", variants={"old": "exposed", name: "exposed"}), before) == 1


def test_cells_without_variants_are_compared_whole():
    assert code(cell("exposed", "off", variants={"a": "exposed"}), cell("blocked", "off")) == 1
    assert code(cell("exposed", variants={"a": "blocked"})) == 1
    assert code(cell("exposed"), cell("inconclusive")) == 1


def test_what_cannot_be_judged():
    assert code(cell("inconclusive")) == 3
    assert code(cell("n/a"), cell("blocked")) == 3
    assert code(cell("exposed", weakness="pool", in_force=False)) == 3
    assert judge(results_of(cell("blocked"), complete=False)).exit == 3
    plan = {"cells": [cell("blocked").id, "other"], "applicable": 2}
    assert judge(results_of(cell("blocked"), plan=plan)).exit == 3


def test_exit_codes_outrank_each_other():
    assert judge(results_of(cell("exposed"), cell("inconclusive", name="c.d"))).exit == 1
    assert judge(results_of(cell("n/a"), cell("inconclusive", name="c.d"))).exit == 3
    assert code(cell("n/a")) == judge(results_of()).exit == 4


def test_an_empty_shard_passes_unless_the_whole_plan_is_empty():
    assert judge(results_of(plan={"cells": ["a"], "applicable": 1, "shards": 2}, shard=2)).exit == 0
    assert judge(results_of(plan={"cells": [], "applicable": 0, "shards": 2}, shard=2)).exit == 4


def test_an_improvement_is_pointed_out():
    judgement = judge(results_of(cell("blocked")), results_of(cell("exposed")))
    assert (judgement.exit, judgement.cases[0].status) == (0, Status.IMPROVED)


def test_a_waiver_lasts_through_its_last_day():
    waivers = [Waiver(cell="a.*.strict.*", reason="known", until=date(2027, 1, 31))]
    assert code(cell("exposed"), waivers=waivers, today=date(2027, 1, 31)) == 0
    assert code(cell("exposed", "untrusted"), waivers=waivers, today=date(2027, 1, 31)) == 1
    late = judge(results_of(cell("exposed")), waivers=waivers, today=date(2027, 2, 1))
    assert late.exit == 1
    assert "expired after 2027-01-31" in late.notes[0]


@given(st.lists(st.sampled_from(Verdict), max_size=6))
def test_the_gate_passes_only_if_all_that_is_claimed_was_blocked(verdicts):
    cells = [cell(verdict, name=f"s.n{number}") for number, verdict in enumerate(verdicts)]
    assert (judge(results_of(*cells)).exit == 0) == (set(verdicts) - {"n/a"} == {"blocked"})


@given(st.integers(0, 60), st.integers(1, 12))
def test_shards_make_up_the_plan_and_are_even(size, count):
    ids = list(map(str, range(size)))
    shards = [shard_of(ids, number, count) for number in range(1, count + 1)]
    assert [name for shard in shards for name in shard] == ids
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def plan_of(*cells, **more):
    ruled_out = {each.id: each.reason for each in cells if each.verdict == "n/a"}
    return {
        "cells": [each.id for each in cells],
        "applicable": len(cells) - len(ruled_out),
        "ruled_out": ruled_out,
    } | more


def test_claims_come_from_the_file():
    claims = {"strict": {"weaknesses": ["pool"]}}
    assert judge(results_of(cell("exposed"), claims=claims)).exit == 0
    assert judge(results_of(cell("exposed", weakness="pool"), claims=claims)).exit == 1
    assert judge(results_of(cell("exposed", "off"), claims=claims)).exit == 1


def test_as_shipped_says_what_it_was_held_to():
    [note] = judge(results_of(cell("blocked", "as-shipped", mode="strict"))).notes
    assert note == "as-shipped found the mode strict on e1000e (intel), and was held to: unmapped, rights, window"


@pytest.mark.parametrize(("kind", "name"), [("protection", "strict"), ("device", "e1000e"), ("IOMMU", "intel")])
def test_a_named_part_has_to_be_tested(kind, name):
    cells = cell("exposed", "off", id="a.b.off.nvme.none"), cell("n/a", reason="no driver")
    judgement = judge(results_of(*cells, plan=plan_of(*cells, named={kind: [name]})), waivers=ANY)
    assert (judgement.exit, judgement.problems) == (3, [f"every cell of the {kind} {name} is n/a: no driver"])
    unnamed = judge(results_of(*cells, plan=plan_of(*cells)))
    assert (unnamed.exit, judgement.problems[0] in unnamed.notes) == (0, True)
    assert judge(results_of(cells[1], plan=plan_of(cells[1], named={kind: [name]}))).exit == 4


def test_a_named_part_is_judged_over_the_whole_plan():
    off, skipped, named = cell("exposed", "off"), cell("n/a"), {"protection": ["off", "strict"]}
    assert judge(results_of(off, skipped, plan=plan_of(off, skipped, OTHER, named=named, shards=2), shard=1)).exit == 0
    assert judge(results_of(off, plan=plan_of(off, skipped, named=named, shards=2), shard=1)).exit == 3


@pytest.mark.parametrize("before", ["exposed", "blocked"])
@pytest.mark.parametrize("now", [{"b": "n/a"}, {"b": "inconclusive"}, {}])
def test_a_variant_that_the_baseline_judged_has_to_be_judged(before, now):
    old = cell(before, "deferred", variants={"a": "blocked", "b": before})
    new = cell("blocked", "deferred", variants={"a": "blocked"} | now)
    assert code(new, old) == 3
    assert code(new, old, waivers=ANY) == 0


def test_a_tolerated_exposure_does_not_hide_a_variant_that_was_not_tested():
    assert code(cell("exposed", "deferred", variants={"a": "exposed", "b": "inconclusive"})) == 3


@pytest.mark.parametrize(
    ("before", "witnessed", "no_target", "expected"),
    [("blocked", None, True, 0), ("blocked", True, True, 3), ("blocked", None, False, 3), ("exposed", None, True, 3)],
)
def test_only_an_old_blocked_without_a_target_is_a_mere_note(before, witnessed, no_target, expected):
    old, new = cell(before, variants={"a": before}), cell("n/a", variants={"a": "n/a"})
    old.variants["a"].witnessed, new.variants["a"].no_target = witnessed, no_target
    judgement = judge(results_of(new, OTHER), results_of(old, OTHER))
    assert (judgement.exit, "has no target" in judgement.notes[0]) == (expected, not expected)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (cell("inconclusive"), 3),
        (cell("inconclusive", in_force=False), 3),
        (cell("exposed", in_force=False), 1),
        (cell("exposed", weakness="pool", in_force=False), 3),
        (cell("inconclusive", in_force=True), 0),
    ],
)
def test_a_waiver_covers_no_failed_boot_or_read_back(found, expected):
    assert judge(results_of(found, OTHER), waivers=ANY).exit == expected


def test_a_waiver_covers_no_missing_result():
    assert judge(results_of(OTHER, plan=plan_of(OTHER, cell("blocked"))), waivers=ANY).exit == 3


def test_a_run_that_judged_nothing_does_not_pass():
    lost = cell("inconclusive", in_force=True)
    assert judge(results_of(lost), waivers=ANY).problems == ["no cell was judged"]
    shard = results_of(lost, plan=plan_of(lost, OTHER, shards=2), shard=1)
    assert judge(shard, waivers=ANY).exit == 3
    assert judge(shard, waivers=[Waiver(cell="a.*", reason="known")]).exit == 0


def test_a_waiver_that_is_not_needed_is_named():
    assert judge(results_of(OTHER), waivers=ANY).notes == ["the waiver for * is not needed by any cell of this run"]
    assert judge(results_of(OTHER, cell("exposed")), waivers=ANY).notes == []
    assert judge(results_of(OTHER, plan=plan_of(OTHER, cell("exposed"), shards=2), shard=1), waivers=ANY).notes == []


def test_a_shipped_waiver_excuses_only_a_broken_claim():
    shipped = [Waiver(cell="a.*", reason="known", shipped=True)]
    [case] = judge(results_of(cell("exposed")), waivers=shipped).cases
    assert (case.status, "dmagate's own waiver for a.*: known" in case.why) == (Status.WAIVED, True)
    assert code(cell("exposed"), cell("blocked"), waivers=shipped) == 1
    assert judge(results_of(cell("inconclusive", in_force=True), OTHER), waivers=shipped).exit == 3
    assert judge(results_of(cell("blocked")), waivers=shipped).notes == []


def test_an_exposure_under_another_protection_excuses_nothing():
    assert code(cell("exposed", in_force=True), cell("exposed", in_force=False)) == 1
    shipped = {mode: cell("exposed", "as-shipped", mode=mode, in_force=True) for mode in ("deferred", "strict")}
    assert code(shipped["strict"], shipped["deferred"]) == 1
    assert code(shipped["strict"], shipped["strict"]) == 0


@pytest.mark.parametrize(
    "cells", [[], [OTHER], [cell("n/a")], [cell("inconclusive")], [cell("exposed", in_force=False)]]
)
def test_a_baseline_has_to_share_a_judged_cell(cells):
    judgement = judge(results_of(cell("blocked")), results_of(*cells))
    assert (judgement.exit, judgement.problems) == (3, ["the baseline shares no judged cell with the run"])


def test_a_baseline_is_held_against_the_whole_plan():
    plan = plan_of(cell("blocked"), OTHER, shards=3)
    assert judge(results_of(cell("blocked"), plan=plan, shard=1), results_of(OTHER)).exit == 0
    assert judge(results_of(cell("blocked"), plan=plan, shard=1), results_of()).exit == 3
    assert judge(results_of(plan=plan, shard=3), results_of()).exit == 0
    assert judge(results_of(), results_of(OTHER)).exit == 4


def test_the_cells_that_were_compared_and_left_out_are_counted():
    assert judge(results_of(OTHER), results_of(OTHER, cell("blocked"), cell("n/a", "off"))).notes == [
        "compared 1 cell with the baseline",
        "the run left out 2 of the baseline's 3 cells, 1 of them judged",
    ]


def test_results_are_judged_as_on_their_own_day():
    waivers = [Waiver(cell="*", reason="known", until=date(2020, 1, 31))]
    remembered = judge(results_of(cell("exposed")), waivers=waivers, today=date(2020, 1, 1)).results
    assert (judge(remembered).exit, judge(remembered, waivers=waivers).exit) == (0, 1)
