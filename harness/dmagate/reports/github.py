"""What stops the gate, as the workflow commands that GitHub Actions shows on a line of the user's code."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from os.path import normpath
from pathlib import Path, PurePosixPath

from dmagate.gate.rules import RunJudgement
from dmagate.reports import leads
from dmagate.reports.choices import Choices
from dmagate.reports.ci import Report
from dmagate.reports.wording import plain
from dmagate.results.coverage import Fate

MAX_ERRORS = 10  # GitHub shows no more for one step


def _in_checkout(file: str, function: str) -> str:
    """Its path from the current folder. The kernel may have been built elsewhere, so any end of the path will do."""
    parts = [part for part in PurePosixPath(normpath(file)).parts if part not in ("/", "//", "..")]
    for start in range(len(parts)):
        with suppress(OSError, ValueError):
            if (path := Path(*parts[start:])).is_file() and function.encode() in path.read_bytes():
                return str(path)
    return ""


def _command(lines: list[str], **properties: object) -> str:
    def escaped(text: object, special: str) -> str:
        return plain(text).translate({ord(each): f"%{ord(each):02X}" for each in special})

    named = ",".join(f"{name}={escaped(value, '%:,')}" for name, value in properties.items() if value)
    return f"::error {named}::{'%0A'.join(escaped(line, '%') for line in lines)}\n"


def _errors(judgement: RunJudgement) -> Iterator[str]:
    run = Choices(judgement.results)
    for lead in leads.of(judgement):
        places = ((_in_checkout(at.file, at.function), at.line) for at in lead.blame.frames if at.file)
        file, line = next((place for place in places if place[0]), ("", 0))
        yield _command([*map(str, lead.told(run).facts)], file=file, line=line, title=lead.title)
    for each in judgement.results.diff or ():
        if each.fate in (Fate.NEVER_RAN, Fate.UNKNOWN) and not judgement.results.shard:
            file, line = _in_checkout(each.file, each.function), min(each.lines_not_run, default=0)
            text = f"The patch changes {each.function}, and nothing shows that it ran."
            yield _command([text], file=file, line=file and line, title="Not tested")


def annotations(report: Report) -> str:
    return "".join(islice(_errors(report.judgement), MAX_ERRORS))
