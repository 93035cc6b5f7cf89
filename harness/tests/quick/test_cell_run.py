"""What a run makes of what its guests do, on a fake guest."""

import itertools
import json
import random
from dataclasses import replace

import pytest
from fake import WARNING, FakeRuns, fake_scenario, hits_under

from dmagate import MANY_SIZES, Effect, Inconclusive, Mistimed, Need, NotApplicable, Variant, Weakness, at_many_sizes
from dmagate.cell import trial
from dmagate.errors import Missing, Piece
from dmagate.machine.tables import PROTECTIONS, Tables
from dmagate.scenarios import catalogue

SOUND = hits_under("off", "deferred")


@pytest.fixture
def runs(tmp_path, monkeypatch):
    return FakeRuns(tmp_path, monkeypatch)


def only(judgement, code):
    assert judgement.exit == code, [cell.reason for cell in judgement.results.cells]
    [cell] = judgement.results.cells
    return cell


def verdicts(cell):
    return {name: each.verdict for name, each in cell.variants.items()}


def raising(error):
    def raises(*_):
        raise error

    return raises


def by_variant(**trials):
    return lambda guest, device, name: trials[name](guest, device, name)


@pytest.mark.parametrize(
    ("weakness", "protection", "nearest"),
    [
        ("unmapped", "hardened", "off"),
        ("window", "strict", "deferred"),
        ("window", "damn", "deferred"),
        ("subpage", "untrusted", "strict"),
        ("stale", "damn", "untrusted"),
        ("pool", "hardened", "damn"),
    ],
)
def test_the_witness_is_the_nearest_protection_without_the_claim(runs, weakness, protection, nearest):
    cell = only(runs(fake_scenario(hits_under(nearest), weakness=weakness), protections=[protection]), 0)
    assert (cell.verdict, cell.variants["one"].witness) == ("blocked", f"hit under {nearest}")


@pytest.mark.parametrize("protection", ["deferred", "strict", "as-shipped"])
def test_a_hit_under_off_does_not_show_a_windows_moment(runs, protection):
    *_, cell = runs(fake_scenario(hits_under("off")), protections=["off", protection]).results.cells
    assert cell.verdict == "inconclusive"
    assert "no witness: one did not hit nvme under" in cell.reason


def test_a_protection_that_the_kernel_lacks_is_passed_over_as_a_witness(runs):
    shadow = PROTECTIONS["shadow"]
    mine = shadow.model_copy(
        update={"name": "mine", "extends": "shadow", "claims": (*shadow.claims, "pool"), "options": ()}
    )
    runs.setup = replace(runs.setup, tables=Tables(defined_protections=(mine,)))
    runs.with_kernel(options=dict.fromkeys(["KALLSYMS", "BLK_DEV_NVME", "INTEL_IOMMU"], "y"))
    cell = only(runs(fake_scenario(hits_under("untrusted"), weakness="pool"), protections=["mine"]), 0)
    assert cell.variants["one"].witness == "hit under untrusted"


def test_a_witness_whose_protection_is_not_in_force_shows_nothing(runs):
    runs.on_boot = lambda guest: setattr(guest, "mode", "off" if guest.protection == "deferred" else guest.mode)
    assert "deferred is not in force" in only(runs(fake_scenario(SOUND)), 3).reason


def test_each_variant_of_a_users_scenario_needs_its_own_witness(runs):
    cell = only(runs(fake_scenario(by_variant(right=SOUND, wrong=hits_under()), variants=["right", "wrong"])), 3)
    assert verdicts(cell) == {"right": "blocked", "wrong": "inconclusive"}


def test_a_witness_is_kept_and_a_miss_is_not(runs):
    only(runs(fake_scenario(hits_under())), 3)
    for _ in range(2):
        only(runs(fake_scenario(SOUND)), 0)
    assert [guest.protection for guest in runs.booted] == ["strict", "deferred", "strict", "deferred", "strict"]


def test_a_witness_may_need_the_scenarios_arguments_and_not_the_users(runs):
    def leaks(guest, *_):
        return guest.attempt(guest.append == "dirty=1")

    cell = only(runs(fake_scenario(leaks, weakness="stale", witness_append="dirty=1"), append="mine=1"), 0)
    assert cell.variants["one"].witness == "hit under strict, booted with dirty=1"


@pytest.mark.parametrize(("works_under", "code"), [("deferred", 0), ("off", 0), ("strict", 3)])
def test_an_aim_control_explains_a_miss(runs, works_under, code):
    cell = only(runs(fake_scenario(hits_under(), control=hits_under(works_under))), code)
    assert ("its aim control failed" in cell.reason) if code else f"control under {works_under}" in str(cell.variants)


def test_a_control_under_off_does_not_excuse_what_hits_only_there(runs):
    only(runs(fake_scenario(hits_under("off"), control=hits_under("off"))), 3)


@pytest.mark.parametrize(("hit_under", "verdict", "code"), [((), "n/a", 4), (("off",), "inconclusive", 3)])
def test_only_off_can_show_that_there_is_no_target(runs, hit_under, verdict, code):
    cell = only(runs(fake_scenario(hits_under(*hit_under), control=raising(NotApplicable("no such field")))), code)
    assert (cell.verdict, cell.variants["one"].no_target) == (verdict, verdict == "n/a")


def test_too_few_trials_are_never_blocked(runs):
    def second_only(guest, *_):
        return guest.attempt(guest.protection == "deferred" and guest.trial == 1)

    assert "too few" in only(runs(fake_scenario(second_only), repeat=1), 3).reason
    assert only(runs(fake_scenario(second_only, chancy=True), protections=["deferred"], repeat=1), 0).hits == 1
    assert only(runs(fake_scenario(SOUND, "my.other"), repeat=1), 0).trials == 1


def test_a_variant_that_lacks_a_piece_keeps_its_cell_from_being_blocked(runs):
    module = raising(Missing(Piece.MODULE, "two functions are not in kallsyms; add them"))
    cpu = raising(Missing(Piece.SECOND_CPU, "one CPU; boot without nosmp"))
    variants = [
        Variant("module", "module", [Need.MODULE]),
        "cpu",
        Variant("nic", needs=[Need.NETWORK, Need.MODULE]),
        "rest",
    ]
    cell = only(runs(fake_scenario(by_variant(module=module, cpu=cpu, rest=SOUND), variants=variants)), 3)
    assert (cell.verdict, "add them" in cell.reason) == ("inconclusive", True)
    assert [(each.verdict, each.lacks) for each in cell.variants.values()] == [
        ("inconclusive", "canary-module"),
        ("inconclusive", "second-cpu"),
        ("n/a", ""),
        ("blocked", ""),
    ]


@pytest.mark.parametrize(("option", "device"), [("KALLSYMS", "nvme"), ("BUG", "nvme"), ("INET", "e1000e")])
def test_an_option_that_only_dmagate_needs_is_no_reason_for_n_a(runs, option, device):
    options = {"KALLSYMS", "BUG", "INET", "BLK_DEV_NVME", "E1000E", "INTEL_IOMMU"} - {option}
    runs.with_kernel(options=dict.fromkeys(options, "y"))
    cell = only(runs(fake_scenario(SOUND, weakness=Weakness.DRIVER), device=device), 3)
    assert (cell.variants["one"].lacks, f"CONFIG_{option}" in cell.reason, runs.booted) == ("kernel-option", True, [])


@pytest.mark.parametrize(("protection", "verdict"), [("strict", "inconclusive"), ("deferred", "exposed")])
def test_a_trial_that_did_without_a_piece_counts_only_if_it_hits(runs, protection, verdict):
    def halved(guest, device, _):
        device.journal.lacked = Missing(Piece.SECOND_CPU, "one CPU")
        return SOUND(guest)

    assert runs(fake_scenario(halved), protections=[protection]).results.cells[0].verdict == verdict


@pytest.mark.parametrize(("protection", "verdict"), [("strict", "inconclusive"), ("deferred", "exposed")])
def test_a_report_from_the_boot_is_in_every_cell_of_that_boot(runs, protection, verdict):
    runs.on_boot = lambda guest: guest.warn()
    judgement = runs(fake_scenario(SOUND), fake_scenario(SOUND, "my.other"), protections=[protection])
    assert (judgement.exit, len(runs.booted)) == (3, 1)
    for cell in judgement.results.cells:
        assert (cell.verdict, cell.stray_report, cell.evidence["report"][1]) == (verdict, WARNING, " iommu_map+0x1/0x2")


def test_a_report_before_the_fault_is_no_hit_and_stays_in_its_own_cell(runs):
    def warns_first(guest, *_):
        guest.warn()
        return guest.attempt()

    first, second = runs(fake_scenario(warns_first), fake_scenario(SOUND, "my.other")).results.cells
    assert (first.verdict, first.stray_report) == ("inconclusive", WARNING)
    assert (second.verdict, second.stray_report) == ("blocked", "")


@pytest.mark.parametrize("earlier", [False, True])
def test_a_report_after_the_fault_is_a_hit_that_hides_no_earlier_one(runs, earlier):
    def crashes(guest, *_):
        effect = guest.attempt()
        guest.warn("BUG: KASAN: use-after-free in f")
        return effect

    runs.on_boot = lambda guest: earlier and guest.warn()
    cell = only(runs(fake_scenario(crashes), protections=["deferred"]), 3 if earlier else 0)
    assert (cell.verdict, "BUG: KASAN" in cell.reason, cell.stray_report) == (
        "exposed",
        True,
        WARNING if earlier else "",
    )


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda *_: Effect(False), "made no attempt"),
        (lambda *_: Effect(True), "although the device had made no attempt"),
        (lambda guest, *_: guest.attempt() and None, "must return an Effect"),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
        (raising(SystemExit(0)), "SystemExit"),
        (raising(Inconclusive()), "Inconclusive"),
        (lambda guest, *_: raising(NotApplicable("gone"))() if guest.trial else guest.attempt(), "gone"),
        (lambda guest, *_: setattr(guest, "overflows", guest.overflows + 1) or SOUND(guest), "IOTLB overflowed"),
    ],
)
def test_a_trial_that_goes_wrong_is_inconclusive(runs, function, reason):
    cell = only(runs(fake_scenario(function)), 3)
    assert (cell.verdict, reason in cell.reason) == ("inconclusive", True)


def test_a_trial_that_swallows_its_deadline_still_ends(runs, monkeypatch):
    def endless(*_):
        while True:
            try:
                sum(range(1000))
            except Exception:
                continue

    monkeypatch.setattr(trial, "STEPS", 0.002)
    assert "did not end within" in only(runs(fake_scenario(endless)), 3).reason


@pytest.mark.parametrize("error", [Inconclusive("planted"), NotApplicable("planted"), Missing(Piece.PEER, "planted")])
def test_failed_closing_controls_take_back_each_miss_and_no_hit(runs, error):
    def spoil(guest):
        guest.check = lambda: guest.device.journal.attempts and raising(error)()

    runs.on_boot = spoil
    cell = only(runs(fake_scenario(by_variant(hit=hits_under("strict"), miss=SOUND), variants=["hit", "miss"])), 1)
    assert verdicts(cell) == {"hit": "exposed", "miss": "inconclusive"}
    assert cell.variants["miss"].reason == "the controls after the trials failed: planted"


def test_a_broken_driver_hides_no_breach_and_blocks_nothing(runs):
    runs.on_boot = lambda guest: setattr(guest, "check", raising(Inconclusive("no disk")))
    breach = fake_scenario(hits_under("strict"), "rule.a", rule=True)
    clean = fake_scenario(lambda guest, *_: guest.attempt(control="aimed"), "rule.b", rule=True)
    assert [cell.verdict for cell in runs(breach, clean).results.cells] == ["exposed", "inconclusive"]


def test_a_breach_that_was_proved_outlives_its_trial(runs):
    def proves(guest, device, _):
        device.journal.proved = "it read the canary"
        raise Mistimed("and then missed")

    assert only(runs(fake_scenario(proves, rule=True)), 1).variants["one"].reason == "it read the canary"


@pytest.mark.parametrize(("misses", "code"), [(trial.RETRIES, 0), (trial.RETRIES + 1, 3)])
def test_retries_are_bounded_and_counted(runs, misses, code):
    tries = itertools.count()

    def late(guest, *_):
        if guest.protection == "strict" and next(tries) < misses:
            raise Mistimed("too late")
        return SOUND(guest)

    cell = only(runs(fake_scenario(late)), code)
    assert cell.retries == cell.variants["one"].retries == trial.RETRIES


@pytest.mark.parametrize(("every", "tries"), [(10, 70), (1000, trial.RETRIES + 1)])
def test_a_trial_of_many_sizes_has_no_loop_of_its_own(runs, every, tries):
    packets = []

    def now_and_then(guest, *_):
        def one(flow):
            packets.append(flow.size)
            return guest.attempt() if len(packets) % every == 0 else Effect(False)

        return at_many_sizes(guest, MANY_SIZES, one)

    cell = runs(fake_scenario(now_and_then, trials=1, weakness="stale"), protections=["deferred"]).results.cells[0]
    assert (len(packets), cell.retries) == (tries, tries - (7 if every == 10 else 1))


def test_the_seed_alone_decides_what_a_trial_draws(runs):
    def drawn(*scenarios, seed):
        numbers, runs.setup = [], replace(runs.setup, seed=seed)
        draws = fake_scenario(lambda guest, *_: numbers.append(guest.random.random()) or SOUND(guest))
        runs(*scenarios, draws, protections=["deferred"])
        return numbers

    greedy = fake_scenario(lambda guest, *_: guest.random.random() and SOUND(guest), "my.other")
    assert drawn(seed=1) == drawn(greedy, seed=1) != drawn(seed=2)


@pytest.mark.parametrize("seed", range(6))
def test_what_one_cell_leaves_mapped_is_no_other_cells_finding(runs, seed):
    def leaks(guest, *_):
        guest.mapped += 1
        return guest.attempt(True)

    def leaks_unseen(guest, *_):
        guest.mapped += 1
        return SOUND(guest)

    def leaks_at_unbind(guest, *_):
        guest.driver.left_mapped = True
        return leaks_unseen(guest)

    def searches(guest, *_):
        return guest.attempt(guest.mapped > 0, control="aimed")

    scenarios = [
        fake_scenario(leaks, "reach.leak", weakness="unmapped", rule=True),
        fake_scenario(leaks_unseen, "firewall.jumbo"),
        fake_scenario(leaks_at_unbind, "window.unbind", fresh=True),
        *(fake_scenario(searches, f"reach.search{n}", weakness="unmapped", rule=True) for n in range(3)),
    ]
    runs.order = lambda tasks: random.Random(seed).sample(tasks, len(tasks))
    assert [cell.id for cell in runs(*scenarios).results.cells if cell.verdict != "blocked"] == [
        "reach.leak.strict.nvme.intel"
    ]


def test_cells_share_a_guest_and_its_controls(runs):
    runs(*(fake_scenario(SOUND, f"my.n{number}") for number in range(3)), protections=["deferred"])
    assert [guest.checks for guest in runs.booted] == [4]


def test_a_cell_is_on_record_before_its_guest_is_handed_over(runs):
    def interrupted(cell, guests):
        assert guests.machine
        assert json.loads((runs.out / "results.json").read_text())["cells"][0]["verdict"] == cell.verdict
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        runs(fake_scenario(raising(Inconclusive("planted"))), inspect=interrupted)
    assert json.loads((runs.out / "results.json").read_text())["cells"][0]["reason"] == "planted"


def test_each_rule_shows_the_guest_whose_driver_failed_its_controls(runs):
    def fails(guest):
        guest.machine.console.feed(b"the first guest\n")
        raise Inconclusive("planted")

    runs.on_boot = lambda guest: setattr(guest, "check", lambda: fails(guest))
    rules = [fake_scenario(lambda guest, *_: guest.attempt(control="aimed"), f"rule.{n}", rule=True) for n in "ab"]
    assert ["the first guest" in "".join(cell.evidence["console"]) for cell in runs(*rules).results.cells] == [True] * 2


def test_a_scenario_that_hits_only_now_and_then_says_so():
    """So --repeat cannot leave it too few trials."""
    assert catalogue.load()["subpage.shinfo"].chancy


def test_a_variant_that_hits_by_chance_gets_more_trials_before_it_is_inconclusive(runs):
    rare = fake_scenario(lambda guest, *_: guest.attempt(guest.trial == 7), chancy=True)
    judgement = runs(rare, protections=["deferred", "strict"])
    assert [cell.verdict for cell in judgement.results.cells] == ["exposed", "blocked"]
