"""Drawing a sequence of steps, shrinking one that fails, and the command that is printed for it."""

import shlex
from random import Random

import pytest

from dmagate.reports.breaches import shortest_way
from dmagate.rules.sequences import drawn, shortest
from quick.test_causes import KNOWN, run


def holds(steps, wanted):
    rest = iter(steps)
    return all(each in rest for each in wanted)


def test_a_seed_decides_the_sequence_and_the_first_has_each_step_once():
    steps = list("abcdefgh")
    firsts = [drawn(steps, Random(seed), 0) for seed in range(20)]
    assert all(sorted(each) == steps for each in firsts) and len({"".join(each) for each in firsts}) > 10
    later = drawn(steps, Random(1), 1)
    assert later == drawn(steps, Random(1), 1) and len(later) == 16 and set(later) <= set(steps)


@pytest.mark.parametrize("seed", range(4))
def test_a_sequence_shrinks_to_the_steps_that_matter_in_their_order(seed):
    random = Random(seed)
    for _ in range(200):
        steps = random.choices("abcdefgh", k=random.randrange(1, 20))
        places = sorted(random.sample(range(len(steps)), random.randrange(min(len(steps), 4) + 1)))
        wanted = [steps[at] for at in places]
        assert shortest(steps, lambda some, wanted=wanted: holds(some, wanted)) == wanted


def test_no_step_can_be_spared_even_if_one_undoes_another():
    for seed in range(200):
        random, fates = Random(seed), {(): False, tuple(range(9)): True}

        def fails(some, fates=fates, random=random):
            return fates.setdefault(tuple(some), random.random() < 0.4)

        found = shortest(range(9), fails)
        assert fails(found) and not any(fails(found[:at] + found[at + 1 :]) for at in range(len(found)))


def test_a_failure_that_does_not_recur_has_no_sequence():
    assert shortest("abc", lambda _: False) is None


def test_the_command_keeps_the_kernel_and_the_machine_and_drops_what_only_run_takes():
    script = "echo '$(x)' -k; true"
    [breach] = run(KNOWN, check=["-c", script]).causes
    repeat = "dmagate run --attacks a --append 'x y' --kernel k --baseline b -p strict -d e1000e -k some.cell"
    [fact] = shortest_way(breach, repeat)
    kept = ["--append", "x y", "--kernel", "k", "-p", "strict", "-d", "e1000e"]
    assert shlex.split(fact.text) == ["dmagate", "check", *kept, "-c", script]
    assert not [*shortest_way(breach, "dmagate 'run"), *shortest_way(run(KNOWN).causes[0], repeat)]
