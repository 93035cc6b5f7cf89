"""Writes the report files beside results.json, bench.json and audit.json."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from dmagate.audit import model
from dmagate.bench import rows
from dmagate.errors import UsageError
from dmagate.gate.rules import RunJudgement
from dmagate.host.files import write_atomically
from dmagate.reports import ci, costs, github, html, kcidb, ktap, runs
from dmagate.results import store
from dmagate.results.migration import M
from dmagate.results.model import Results

WRITERS = {"junit": ci.junit, "tap": ktap.tap, "markdown": ci.markdown}
WRITERS |= {"kcidb": kcidb.kcidb, "github": github.annotations}  # only for a run
# By command: the files of the first writers
RUN = "junit.xml", "results.tap", "summary.md", "kcidb.json"
AUDIT = "audit.junit.xml", "audit.tap", "audit.md"
BENCH = "bench.junit.xml", "bench.tap", "bench.md"
PAGE = "report.html"
FIGURES = [
    f"figures/{name}.svg"
    for name in ("exposure-cost", "instructions", "throughput", "netfilter", "exposure", "memory", "iotlb")
]


def _beside(kind: type[M], name: str, *folders: Path) -> M | None:
    """Another command's file only adds to a report, so one that is absent or damaged is left out."""
    for folder in folders:
        with suppress(UsageError):
            return store.load_as(kind, folder / name, name)
    return None


def bench_in(*folders: Path) -> rows.Bench | None:
    return _beside(rows.Bench, rows.FILE, *folders)


def results_in(*folders: Path) -> Results | None:
    return _beside(Results, store.FILE, *folders)


def _write_figures(bench: rows.Bench, found: Results | None, folder: Path) -> str | None:
    """Returns the one that the page shows."""
    from dmagate.reports import figures  # matplotlib takes a second to load

    drawn = dict(figures.all_of(bench, found))
    for name in FIGURES:
        (folder / name).unlink(missing_ok=True)
    for name, picture in drawn.items():
        write_atomically(folder / "figures" / f"{name}.svg", picture.encode())
    return drawn.get("exposure-cost")


def _write_page(
    start: Iterable[str] | None, bench: rows.Bench | None, audit: model.Audit | None, folders: Sequence[Path]
) -> None:
    picture = _write_figures(bench, results_in(*folders), folders[0]) if bench else None
    write_atomically(folders[0] / PAGE, map(str.encode, html.with_sections(start, bench, picture, audit)))


def refresh_page(folder: Path, *elsewhere: Path) -> None:
    """Write what the page says of costs and the audit anew. The gate's part stays as it was judged."""
    folders = folder, *elsewhere
    bench, audit = bench_in(*folders), _beside(model.Audit, model.FILE, *folders)
    earlier = (folder / PAGE).read_text(errors="replace") if (folder / PAGE).is_file() else None
    if bench or audit or html.SECTIONS in (earlier or ""):
        _write_page([earlier.partition(html.SECTIONS)[0]] if earlier else None, bench, audit, folders)


def write(report: ci.Report, names: Sequence[str], folder: Path) -> None:
    for name, writer in zip(names, WRITERS.values(), strict=False):
        write_atomically(folder / name, writer(report).encode())


def write_all(judgement: RunJudgement, folder: Path, *elsewhere: Path) -> None:
    """A bench or an audit is taken from the first of the folders that has one."""
    bench = bench_in(folder, *elsewhere)
    write(runs.report(judgement, bench), RUN, folder)
    audit = _beside(model.Audit, model.FILE, folder, *elsewhere)
    _write_page(html.gates_part(judgement), bench, audit, [folder, *elsewhere])


def write_costs(bench: rows.Bench, folder: Path) -> None:
    rows.save(bench, folder)
    write_atomically(folder / "bench.csv", costs.as_csv(bench).encode())
    write_atomically(folder / "bench.tex", costs.as_latex(bench).encode())
    refresh_page(folder)
