"""Generating, placing and shrinking loans, which needs no guest."""

from itertools import pairwise
from random import Random

from hypothesis import given
from hypothesis import strategies as st

from dmagate import PAGE, Api, Cases, Direction, Loan, Option, Segment, Way, sweeps
from dmagate.devices.ways import LIVE, READ, Listing
from dmagate.rules.cases import ARENA_SIZE, MAX_SEGMENTS
from dmagate.rules.loans import extent, lay_out, shrink

CASES = [variant.value for variant in sweeps() if variant.name != "real-io"]
PLAIN = Cases().control()


@st.composite
def batches(draw):
    return draw(st.sampled_from(CASES)).batch(Random(draw(st.integers(0, 1 << 30))), draw(st.integers(0, 5)))


@given(batches())
def test_a_batch_fits_the_module_and_no_two_loans_touch(loans):
    assert extent(loans) <= ARENA_SIZE
    assert sum(len(loan.segments) for loan in loans) <= MAX_SEGMENTS
    places = [spans for loan, spans in zip(loans, lay_out(loans), strict=True) if not loan.api.allocates]
    pages = [[span.whole_pages() for span in spans] for spans in places]
    assert all(one.address + one.length <= other.address for spans in pages for one, other in pairwise(spans))
    assert all(one[-1].address + one[-1].length + 2 * PAGE <= other[0].address for one, other in pairwise(pages))


@given(st.integers(0, 1 << 30))
def test_one_batch_lies_on_both_sides_of_the_main_branches(seed):
    loans = Cases([Api.dma_map_single]).batch(Random(seed), 0)
    assert loans == Cases([Api.dma_map_single]).batch(Random(seed), 0)
    assert {loan.direction for loan in loans} == set(Direction)
    assert {min(loan.segments[0].pages, 3) for loan in loans} == {1, 2, 3}
    assert {bool(loan.segments[0].offset) for loan in loans} == {False, True}
    assert {Option.DMA_ATTR_SKIP_CPU_SYNC in loan.options for loan in loans} == {False, True}


@given(st.integers(0, 1 << 30), st.integers(0, 5), st.sampled_from([(512, 256 << 10), (128, 1408)]))
def test_real_io_keeps_to_what_its_device_allows(seed, trial, limits):
    unit, longest = limits
    [loan] = Cases([Api.real_io], [Direction.DMA_TO_DEVICE]).real(Random(seed), trial, unit, longest)
    assert 0 < loan.length <= longest
    assert all(each.length % unit == each.offset % unit == 0 for each in loan.segments)


@given(st.integers(17, 100_000), st.integers(0, 1 << 30))
def test_a_failure_shrinks_to_its_threshold(threshold, seed):
    def breach_in(batch):
        wrong = (loan.length >= threshold and Option.DMA_ATTR_PRIVILEGED in loan.options for loan in batch)
        return "breach" * any(wrong)

    culprit = Loan(Api.dma_map_page, Direction.DMA_TO_DEVICE, (Segment(3 * threshold, 77),), Option(7), True)
    loans = [*Cases().batch(Random(seed), 0)[:20], culprit]
    *_, ([smallest], _) = shrink(loans, "breach", PLAIN, 1, breach_in)
    assert breach_in([smallest])
    if len(smallest.segments) == 1:
        assert (smallest.segments[0].offset, smallest.options) == (0, Option.DMA_ATTR_PRIVILEGED)
        assert smallest.length <= 1.05 * threshold


def test_a_failure_that_takes_many_loans_keeps_them():
    *_, (smallest, _) = shrink([PLAIN] * 40, "breach", PLAIN, 1, lambda batch: "breach" * (len(batch) >= 7))
    assert len(smallest) == 7


@given(st.sets(st.integers(1, 30)), st.sets(st.integers(1, 30)))
def test_what_is_gained_does_not_depend_on_how_pages_are_joined(before, after):
    def listing(pages):
        starts = [page for page in pages if page - 1 not in pages]
        lengths = [next(n for n in range(32) if start + n not in pages) for start in starts]
        runs = zip(starts, lengths, strict=True)
        return Listing(frozenset(Way(s * PAGE, (s + 9) * PAGE, n * PAGE, READ | LIVE) for s, n in runs), False, 0)

    assert {way.address // PAGE for way in listing(after).since(listing(before))} == after - before
