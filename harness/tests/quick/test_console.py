"""Which lines of a console are the kernel's bug reports. consoles/README.md says where the logs come from."""

import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmagate.architectures import ARM64, X86_64
from dmagate.cell.console import Excerpt, report_in
from dmagate.machine.console import EDGE, MAX_LOG, MAX_REPORTS, REPORT_LINES, Console
from quick.test_parsers import CUTS, channel, in_pieces

CONSOLES = Path(__file__).parents[1] / "consoles"
ARCHITECTURES = {"x86_64": X86_64, "arm64": ARM64}
MARK = "»"
WARN, END = "WARNING: CPU: 0 PID: 1 at x.c:1 f+0x1/0x2", "---[ end trace 0000000000000000 ]---"
FLOOD = ["y" * 99] * (MAX_LOG // 100)


def logs_in(name):
    for log in f"\n{(CONSOLES / f'{name}.txt').read_text('utf-8')}".split("\n## ")[1:]:
        heading, *lines = log.splitlines()
        architecture, kind, _source = heading.split(" | ")
        yield pytest.param(ARCHITECTURES[architecture], lines, id=f"{name}: {architecture} {kind}")


BARE = [*logs_in("documentation"), *logs_in("made")]
LOGS = [*logs_in("syzkaller"), *BARE]


def printed(lines, before=""):
    return "".join(f"{before}{line.replace(MARK, '')}\r\n" for line in lines).encode()


def marked(lines):
    return [line.partition(MARK)[2] for line in lines if MARK in line]


def fed(*pieces, architecture=X86_64):
    console = channel(Console, architecture)
    for piece in pieces:
        console.feed(piece)
    return console


@pytest.mark.parametrize(("architecture", "lines"), LOGS)
def test_the_reports_of_a_log_are_found_and_nothing_else(architecture, lines):
    assert fed(printed(lines), architecture=architecture).reports == marked(lines)


@pytest.mark.parametrize("unfinished", ["", "/ # ", "x" * 5000], ids=["alone", "prompt", "long"])
@pytest.mark.parametrize("prefix", ["<4>", "[    1.500000] ", "[  T123] ", "<4>[123456.500000][    C0] "])
def test_a_prefix_changes_nothing(unfinished, prefix):
    for architecture, lines in (log.values for log in BARE):
        assert fed(printed(lines, unfinished + prefix), architecture=architecture).reports == marked(lines)


@pytest.mark.parametrize("unfinished", ["/ # ", "copied", "." * 5000], ids=["prompt", "word", "long"])
def test_a_report_without_a_prefix_may_go_on_from_an_unfinished_line(unfinished):
    for architecture, lines in (log.values for log in logs_in("made")):
        reports = fed(printed(lines, unfinished), architecture=architecture).reports
        assert len(reports) == len(marked(lines)), lines
        assert all(found.endswith(report) for found, report in zip(reports, marked(lines), strict=True))


@pytest.mark.parametrize("architecture", ARCHITECTURES.values(), ids=ARCHITECTURES)
def test_an_ordinary_boot_has_no_report(architecture):
    console = fed((CONSOLES / "boot.log").read_bytes(), architecture=architecture)
    assert (console.reports, console.last_lines(1)) == ([], ["dmagate: warnings reach the console"])


FRAGMENTS = st.one_of(
    st.sampled_from([printed([line]) for log in LOGS for line in log.values[1]]),
    st.sampled_from([b"\n", b"\r", b"<4>", b"BUG: ", b"x" * (EDGE - 10), b"." * 2 * EDGE]),
    st.binary(max_size=8),
)


@given(st.lists(FRAGMENTS, max_size=30).map(b"".join), CUTS, st.sampled_from([X86_64, ARM64]))
def test_how_the_bytes_arrive_never_changes_the_reports(data, cuts, architecture):
    whole = fed(data, architecture=architecture)
    for pieces in (in_pieces(data, cuts), [data[at : at + 7] for at in range(0, len(data), 7)]):
        console = fed(*pieces, architecture=architecture)
        assert (console.reports, console.traces) == (whole.reports, whole.traces)


@pytest.mark.parametrize("unit", ["a", "a ", "[", "[1.1]", "<1", "1", "WARNING: ", "WARNING: [] ", "Oops: ", "BUG "])
@pytest.mark.parametrize("width", [2 * EDGE, MAX_LOG])
def test_no_flood_makes_the_pattern_slow(unit, width):
    data = printed([unit * (width // len(unit))] * (MAX_LOG // width))
    start = time.process_time()
    fed(data)
    assert time.process_time() - start < 2


def test_a_report_keeps_its_trace_when_the_middle_of_the_log_is_cut_out():
    first, second = [f"[    1.5] {WARN}", " f+0x1/0x2", END], ["BUG: KASAN: invalid-access", " g+0x1/0x2", "=" * 66]
    console = fed(printed(FLOOD).upper())
    excerpt = Excerpt(console)
    console.feed(printed([*first, "between", *second, *FLOOD]))
    assert WARN not in console.text()
    assert [report_in(console, number) for number in (0, 1, -1)] == [first, second, second]
    assert excerpt.evidence() == {"console": FLOOD[:12], "report": first}


def test_a_trace_grows_as_it_arrives_up_to_a_limit():
    console = fed(printed([WARN, "Oops: 0002 [#1]"]))
    assert report_in(console, 0) == [WARN, "Oops: 0002 [#1]"]
    console.feed(printed(FLOOD))
    assert report_in(console, 1) == ["Oops: 0002 [#1]", *FLOOD[: REPORT_LINES - 1]]


def test_a_trace_starts_with_its_report_after_a_long_unfinished_line():
    assert report_in(fed(printed([WARN], "." * 500)), 0) == [WARN]


def test_a_flood_of_reports_is_bounded():
    console = fed(printed([WARN] * 2 * MAX_REPORTS))
    assert len(console.reports) == len(console.traces) == MAX_REPORTS


def test_an_excerpt_has_no_report_of_an_earlier_cell():
    console = fed(printed([WARN, END]))
    excerpt = Excerpt(console)
    console.feed(printed(["quiet"]))
    assert excerpt.evidence() == {"console": ["quiet"]}
    console.feed(printed(["BUG: later"]))
    assert excerpt.evidence()["report"] == ["BUG: later"]
