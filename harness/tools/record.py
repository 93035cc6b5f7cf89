"""Records in results/ what the given --out folders hold: the verdicts of a run, a bench's figures, an audit."""

import json
import shutil
import sys
from pathlib import Path

import verdicts

from dmagate.audit import model
from dmagate.bench import rows
from dmagate.errors import UsageError
from dmagate.results import store

FOLDER = verdicts.FILE.parent


def compact(bench: rows.Bench) -> str:
    """A line for each figure."""
    fields = bench.model_dump(mode="json", exclude_none=True)
    lists = {name: fields.pop(name) for name in ("rows", "curves")}
    text = json.dumps(fields)[:-1]
    for name, figures in lists.items():
        text += f', "{name}": [\n' + ",\n".join(json.dumps(each, separators=(",", ":")) for each in figures) + "\n]"
    return text + "}\n"


def record(out: Path) -> None:
    """The verdicts are added to the table. A bench or an audit takes the earlier one's place."""
    run, bench, audit = (out / name for name in (store.FILE, rows.FILE, model.FILE))
    if not any(file.is_file() for file in (run, bench, audit)):
        raise UsageError(f"it has no {run.name}, {bench.name} or {audit.name}")
    if run.is_file():
        verdicts.FILE.write_text(verdicts.as_text(verdicts.load() | verdicts.entries_of(store.load(run))))
    if bench.is_file():
        if not (measured := rows.load(bench)).complete:
            raise UsageError("its bench did not finish")
        (FOLDER / bench.name).write_text(compact(measured))
    if audit.is_file():
        if not store.load_as(model.Audit, audit, audit.name).complete:
            raise UsageError("its audit did not finish")
        shutil.copy(audit, FOLDER)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        try:
            record(Path(argument))
        except UsageError as error:
            sys.exit(f"{argument}: {error}")
