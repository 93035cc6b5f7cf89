"""The call traces in a cell's evidence. guests/test_matrix.py checks those of real guests."""

from hypothesis import given
from hypothesis import strategies as st

from dmagate.guest.symbols import Symbols
from dmagate.guest.traces import explain
from dmagate.guest.unwinding import Frame, unwind

SIZE = 0x100
SYMBOLS = Symbols("".join(f"{SIZE * number:016x} t f{number}\n" for number in range(1, 41)))


def returning_to(caller, callee=None):
    return Frame(SIZE * caller + 0x20, callee and SIZE * callee)


@given(st.lists(st.lists(st.tuples(st.integers(21, 39), st.none() | st.integers(21, 39)), max_size=4), max_size=12))
def test_what_earlier_calls_left_is_no_part_of_a_chain_of_direct_calls(leftovers):
    live = [returning_to(number + 1, number) for number in range(1, len(leftovers) + 2)]
    stack = live[:1]
    for frame, stale in zip(live[1:], leftovers, strict=True):
        stack += [*(returning_to(*each) for each in stale), frame]
    assert unwind(SYMBOLS, stack) == [(frame.address, True) for frame in live]


def test_an_indirect_call_is_bridged_and_marked():
    stale, indirect, above = returning_to(30, 31), returning_to(3), returning_to(4, 3)
    chain = unwind(SYMBOLS, [returning_to(2, 1), stale, indirect, above])
    assert chain[1:] == [(indirect.address, False), (above.address, True)]


@given(st.lists(st.builds(Frame, st.integers(0, 2**64 - 1) | st.integers(0, 50 * SIZE), st.none() | st.integers(0))))
def test_any_stack_gives_some_of_its_frames_in_order(stack):
    addresses = iter(frame.address for frame in stack)
    assert all(address in addresses for address, _ in unwind(SYMBOLS, stack))


def test_a_hit_is_placed_in_or_beside_its_loan():
    call = {"function": SIZE, "age": 2_500_000, "stack": [returning_to(2, 1)._asdict()], "inside": [3 * SIZE]}
    loan = {"address": 0x1000, "length": 16, "direction": 1, "begun": call}
    shown = explain(SYMBOLS, 0x1004, [loan | {"ended": call}])
    assert "is byte 4 of a loan of 16 bytes (DMA_TO_DEVICE), which was unmapped 2.50 ms" in shown["loan"]
    assert shown["traces"]["unmapped by"] == ["f1, which ran f3", "f2+0x20"]
    assert "lies 8 bytes past the end of" in explain(SYMBOLS, 0x1018, [loan])["loan"]
    assert "no call of the DMA API" in explain(SYMBOLS, 0x1018, [])["loan"]
