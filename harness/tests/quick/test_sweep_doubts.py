"""What a sweep has seen and cannot prove, or could not look at in time, is no clean miss."""

import runpy
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from dmagate import Inconclusive, Mistimed, Way
from dmagate.host import paths
from dmagate.rules.lending import Lent

PAGE = Way(0x5000, 0x9000, 4096, 7)


def breach_of(name):
    return runpy.run_path(str(paths.ATTACKS / f"sweep_{name}.py"))["breach"]


def lender(*batches):
    """Each batch has the pages that come and go beside its loans, and the guest's time until they are looked at."""
    left, clock = list(batches), SimpleNamespace(clock=0)

    @contextmanager
    def lending(*_, **__):
        gained, clock.clock = left.pop(0)
        nothing = dict.fromkeys(("data", "holding", "of_the_gained", "cached", "warm", "end"), lambda *_: [])
        yield SimpleNamespace(
            **nothing,
            gained=gained,
            exact=True,
            answers=(),
            secrets=SimpleNamespace(around=1, later=2),
            during=SimpleNamespace(clock=0),
            in_their_pages=lambda _: False,
            gone=list,
            may_be_flushed=lambda: True,
        )

    reach = SimpleNamespace(prove=lambda ways, what, **_: what if ways else "", now=lambda: clock)
    return SimpleNamespace(lending=lending, settled=nullcontext, reach=reach, cpus=SimpleNamespace(sleep=lambda _: 0))


@pytest.mark.parametrize("name", ["rights", "unmapped"])
def test_a_breach_that_does_not_recur_is_inconclusive(name):
    assert breach_of(name)(lender(([], 0)), []) == ""
    assert "a page" in breach_of(name)(lender(([PAGE], 0), ([PAGE], 0)), [])
    with pytest.raises(Inconclusive, match="0x5000") as raised:
        breach_of(name)(lender(([PAGE], 0), ([], 0)), [])
    assert raised.type is not Mistimed


def test_a_window_that_a_timer_may_have_closed_twice_is_tried_again():
    assert breach_of("window")(lender(([], 0), ([], 1_000_000)), []) == ""
    with pytest.raises(Mistimed, match="a timer"):
        breach_of("window")(lender(([], 0), ([], 30_000_000)), [])


def test_a_flush_is_noticed_although_the_monitor_has_used_a_neighbour_since():
    def lent(cached):
        ways = [SimpleNamespace(address=page << 12, live=True) for page in range(1, 6)]
        device = SimpleNamespace(route=lambda address: SimpleNamespace(cached=address >> 12 in cached))
        return SimpleNamespace(before=SimpleNamespace(ways=ways), reach=SimpleNamespace(device=device), _has_iommu=True)

    assert not Lent.may_be_flushed(lent(range(6)))
    assert Lent.may_be_flushed(lent([1])) and Lent.may_be_flushed(lent([1, 5]))
