"""The one function that judges a cell's facts."""

from fake import fake_scenario, hits_under
from hypothesis import given
from hypothesis import strategies as st

from dmagate.cell.facts import (
    CellFacts,
    CommandFacts,
    Ending,
    GuestFacts,
    Obstacle,
    Readback,
    VariantFacts,
    Witness,
    WitnessResult,
)
from dmagate.cell.plan import CellKey
from dmagate.cell.verdicts import judge
from dmagate.errors import Piece

KEY, SCENARIO = CellKey("my.own", "strict", "nvme", "intel"), fake_scenario(hits_under(), variants=("a", "b"))
RARELY = st.sampled_from(["", "", "", "it broke"])
OBSTACLES = [Obstacle(reason="no"), Obstacle(reason="no", cannot_exist=True), Obstacle(reason="no", lacks=Piece.MODULE)]
VARIANTS = st.builds(
    VariantFacts,
    wanted=st.integers(0, 2),
    trials=st.sampled_from([2, 2, 1, 0]),
    hits=st.sampled_from([0, 0, 1]),
    obstacle=st.sampled_from([None] * 4 + OBSTACLES),
    aimed=RARELY,
)
GUESTS = st.builds(
    GuestFacts,
    readback=st.builds(Readback, mode=st.just("strict"), problem=RARELY, found=st.just({})),
    checked=st.sampled_from([True, True, False]),
    ending=st.sampled_from(Ending),
)
FACTS = st.builds(
    CellFacts,
    variants=st.fixed_dictionaries({"a": VARIANTS, "b": VARIANTS}),
    guests=st.lists(GUESTS, max_size=2).map(tuple),
    failure=RARELY,
    stray_report=RARELY,
)
HIT = Witness(answer=WitnessResult(), protection="deferred")
WITNESSES = st.dictionaries(st.sampled_from("ab"), st.sampled_from([HIT, HIT, "it missed"]))


@given(FACTS, WITNESSES)
def test_a_variant_is_blocked_exactly_when_every_check_is_on_record(facts, witnesses):
    cell = judge(facts, SCENARIO, KEY, witnesses)
    guests_sound = all(g.checked and g.ending != "unchecked" and not g.readback.problem for g in facts.guests)
    sound = facts.guests and guests_sound and not facts.failure and not facts.stray_report
    for name, seen in facts.variants.items():
        missed = not seen.hits and not seen.obstacle and seen.trials >= seen.wanted and seen.trials
        assert (cell.variants[name].verdict == "blocked") == bool(
            sound and missed and (seen.aimed or witnesses.get(name) is HIT)
        )
        assert (cell.variants[name].verdict == "exposed") == bool(seen.hits)


@given(FACTS, WITNESSES)
def test_a_cell_is_no_better_than_its_worst_variant(facts, witnesses):
    cell = judge(facts, SCENARIO, KEY, witnesses)
    verdicts = {each.verdict for each in cell.variants.values()}
    worst = next(each for each in ("exposed", "inconclusive", "blocked", "n/a") if each in verdicts)
    assert cell.verdict == ("inconclusive" if worst == "n/a" and (facts.failure or facts.stray_report) else worst)
    assert cell.reason and cell.stray_report == facts.stray_report


COMMANDS = st.builds(
    CommandFacts,
    wanted=st.just(2),
    limit=st.just(1),
    statuses=st.sampled_from([(0, 0), (0, 0), (0,), (), (0, 1), (None,)]),
    accesses=st.integers(0, 1),
    loans=st.integers(0, 1),
    unbound=st.sampled_from([True, True, False]),
    unconfined=st.sampled_from([False, False, True]),
)


@given(FACTS, COMMANDS)
def test_a_command_is_blocked_exactly_when_it_worked_and_the_monitor_saw_it_all(facts, command):
    facts = facts.model_copy(update={"command": command, "variants": {"monitor": VariantFacts(wanted=1)}})
    sound = facts.readback and not facts.readback.problem and not facts.failure and not facts.stray_report
    worked = command.statuses == (0, 0) and (command.accesses or command.loans) and command.unbound
    cell = judge(facts, SCENARIO, KEY, {})
    assert (cell.verdict == "blocked") == bool(sound and worked and not command.unconfined)
    assert any(each.verdict == "inconclusive" for each in cell.variants.values()) != bool(sound and worked)


def test_facts_that_say_nothing_are_inconclusive():
    for variants in ({}, {"a": VariantFacts(wanted=0)}):
        assert judge(CellFacts(variants=variants), SCENARIO, KEY, {"a": HIT}).verdict == "inconclusive"
