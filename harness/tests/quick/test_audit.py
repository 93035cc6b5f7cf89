"""The audit's options, its walk of the IOMMU's tables, and its symbols."""

import struct
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from dmagate import PAGE
from dmagate.devices.reach import walk
from dmagate.guest.symbols import MAX_FUNCTION, Symbols
from dmagate.host import paths

BASELINE = paths.ROOT / "results/audit.json"


def test_bad_usage(command, tmp_path):
    assert "nothing to audit" in command("audit -p off").exits(2).stderr
    assert "not an audit file" in command("audit --baseline", paths.ROOT / "results/bench.json").exits(2).stderr
    assert "overwrite the baseline" in command("audit --baseline", BASELINE, "--out", BASELINE.parent).exits(2).stderr


@given(st.dictionaries(st.integers(0, 2**27 - 1), st.tuples(st.integers(0, 2**30), st.integers(1, 3)), max_size=6))
def test_walking_tables_gives_back_what_was_mapped(mapped):
    tables = {(): {}}
    for page, (physical, rights) in mapped.items():
        path = (page >> 18, page >> 9 & 511, page & 511)
        for depth in (1, 2):
            tables.setdefault(path[:depth], {})
            tables[path[: depth - 1]][path[depth - 1]] = list(tables).index(path[:depth]) * PAGE | 3
        tables[path[:2]][path[2]] = physical * PAGE | rights

    def read(address):
        return struct.pack("<512Q", *(list(tables.values())[address // PAGE].get(n, 0) for n in range(512)))

    found = [(way.address // PAGE, (way.physical // PAGE, way.read + 2 * way.write)) for way in walk(read, 0, 3)]
    assert Counter(found) == Counter(mapped.items())


@given(st.sets(st.integers(1, 2**64 - 2), min_size=1), st.text())
def test_an_address_belongs_to_the_symbol_before_it(starts, noise):
    lines = [f"{start:016x} t f{start}.isra.0\t[module]\n{start + 1:016x} d data" for start in starts]
    symbols = Symbols("\n".join([*lines, noise, "0000000000000000 T hidden"]))
    for start in starts:
        assert symbols.name(start) == f"f{start}"
        assert symbols.name(symbols.at(start).end - 1) == f"f{start}"
    assert symbols.name(min(starts) - 1) == "(unknown)"


@given(st.lists(st.integers(1, 6).map(lambda step: step * MAX_FUNCTION // 2), min_size=1))
def test_names_that_share_an_address_share_its_end(starts):
    symbols = Symbols("".join(f"{start:016x} t f{number}\n" for number, start in enumerate(starts)))
    ends = {
        start: min(start + MAX_FUNCTION, *(later for later in (*starts, 2**64) if later > start)) for start in starts
    }
    assert {symbol.label: (symbol.start, symbol.end) for symbol in symbols.all} == {
        f"f{number}": (start, ends[start]) for number, start in enumerate(starts)
    }
    assert symbols.at(starts[-1]).label == f"f{len(starts) - 1}"
    assert symbols.at(max(ends.values())) is None
    assert [each.start for each in symbols.labelled(lambda label: label != "f0")] == sorted(starts[1:])
