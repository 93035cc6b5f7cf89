"""The commands that work on result files alone."""

import errno
import json
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Option

from dmagate.audit.model import Audit
from dmagate.bench.rows import Bench
from dmagate.cli import outputs
from dmagate.cli.common import Gate, report_command
from dmagate.cli.ending import Done, failure_stands
from dmagate.cli.options import BaselineOption, OutOption, WaiversOption, only
from dmagate.errors import SetupError, UsageError
from dmagate.gate import criteria
from dmagate.gate.rules import RunJudgement, judge
from dmagate.host import commands, streams
from dmagate.reports import files, html, runs, terminal
from dmagate.reports.choices import Choices
from dmagate.reports.wording import summary
from dmagate.results import store
from dmagate.results.model import Model, Results

MODELS: dict[str, type[Model]] = {"results": Results, "bench": Bench, "audit": Audit}
FORMATS = *files.WRITERS, "html"
AfreshOption = Annotated[bool, Option("--afresh", help="Ignore the baseline and waivers that the results remember.")]


def _folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _finish(judgement: RunJudgement, again: str, *folders: Path) -> NoReturn:
    terminal.show(judgement, files.bench_in(*folders), again)
    raise Done(judgement.exit)


def _explain(judgement: RunJudgement, patterns: list[str], bench: Bench | None) -> NoReturn:
    found = {each: [c for c in judgement.cases if fnmatchcase(c.id, each.strip().lower())] for each in patterns}
    if idle := [pattern for pattern, cases in found.items() if not cases]:
        raise UsageError(f"--cell {idle[0]} matches no cell of these results; it is a shell pattern for the whole id")
    chosen = {case.id: case for cases in found.values() for case in cases}
    terminal.explain(chosen.values(), Choices(judgement.results, bench))
    print(summary(judgement))
    raise Done(judgement.exit)


def compare(old: Path, new: Path, waivers: WaiversOption = None, afresh: AfreshOption = False) -> None:
    """Judge NEW with OLD as its baseline."""
    judgement = judge(Gate(old, waivers, afresh=afresh).bind(store.load(new)))
    _finish(judgement, report_command(new, old, waivers, afresh=afresh), _folder_of(new))


def merge(
    shards: Annotated[list[Path], Argument(metavar="RESULTS...")],
    out: OutOption = Path("dmagate-out"),
    baselines: BaselineOption = None,
    waivers: WaiversOption = None,
    afresh: AfreshOption = False,
) -> None:
    """Join the results of a run's shards, and judge them."""
    baseline = only("--baseline", baselines)
    gate, parts = Gate(baseline, waivers, afresh=afresh), [(path, store.load(path)) for path in shards]
    outputs.RUN.check(out, baseline)
    merged = store.merge(parts)
    merged.terms = criteria.shared(parts, gate.replaces)
    judgement = judge(gate.bind(merged))
    with failure_stands(lambda: judgement.exit), outputs.RUN.held(out):
        outputs.set_aside(out, outputs.RUN.reports)
        store.save(merged, out)
        outputs.gather(out, {cell.id: _folder_of(path) for path, part in parts for cell in part.cells})
        outputs.RUN.drop_outdated(out)
        files.write_all(judgement, out)
    _finish(judgement, report_command(out), out)


def report(
    path: Annotated[Path, Argument(metavar="RESULTS")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Default: beside the results.")] = None,
    form: Annotated[
        str | None, Option("--format", metavar="|".join(FORMATS), help="Print this report, and write no file.")
    ] = None,
    cells: Annotated[
        list[str] | None, Option("--cell", metavar="PATTERN", help="Print these cells' evidence, and write no file.")
    ] = None,
    full: Annotated[bool, Option("--full", help="Print every finding and every table, and write no file.")] = False,
    baselines: BaselineOption = None,
    waivers: WaiversOption = None,
    afresh: AfreshOption = False,
) -> None:
    """Judge results again, and write them as JUnit XML, TAP, KCIDB, Markdown and HTML."""
    if form and form not in FORMATS:
        raise UsageError(f"unknown format '{form}'. Choose from {', '.join(FORMATS)}.")
    if cells and (form or out):
        raise UsageError("--cell prints to the terminal, and takes neither --format nor --out")
    if full and (cells or form or out):
        raise UsageError("--full prints to the terminal, and takes none of --cell, --format and --out")
    folder, baseline = _folder_of(path), only("--baseline", baselines)
    with commands.lasting():
        judgement = judge(Gate(baseline, waivers, afresh=afresh).bind(store.load(path)))
    bench = files.bench_in(folder)
    if cells:
        _explain(judgement, cells, bench)
    if full:
        terminal.show_all(judgement, bench)
        raise Done(judgement.exit)
    if not form:
        out = out or folder
        outputs.RUN.check(out, None)
        with failure_stands(lambda: judgement.exit), outputs.RUN.held(out):
            files.write_all(judgement, out, folder)
        _finish(judgement, report_command(path, baseline, waivers, afresh=afresh), out, folder)
    with failure_stands(lambda: judgement.exit):
        writer = files.WRITERS.get(form)
        sys.stdout.write(writer(runs.report(judgement, bench)) if writer else html.page(judgement, bench))
        if (error := streams.loss()) and error.errno != errno.EPIPE:  # a reader may stop when it has enough
            raise SetupError(f"cannot write the report: {error.strerror}")
    raise Done(judgement.exit)


def schema(file: Annotated[str, Argument(metavar=f"[{'|'.join(MODELS)}]")] = "results") -> None:
    """Print the JSON Schema of results.json, bench.json or audit.json."""
    if not (model := MODELS.get(file.removesuffix(".json"))):
        raise UsageError(f"there is no schema '{file}'. Choose from {', '.join(MODELS)}.")
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    print(json.dumps(dialect | model.model_json_schema(), indent=1))
