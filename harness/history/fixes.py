"""Boots Debian's kernels from before and after real fixes, and counts the fixes that dmagate tells apart.

Exits 1 if it no longer tells apart one that fixes.toml has a cause for.
"""

import subprocess
import sys
import tomllib
from collections import Counter
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from dmagate.errors import SetupError
from dmagate.host import cache as files
from dmagate.results import store
from dmagate.results.model import JUDGED, Breach, Results
from dmagate.sources import debian

OUT = Path("dmagate-out/history")
LAST_BACKPORT = 95  # later releases are in Debian's own suite


class Fix(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    subject: str
    first_in: int  # these two are releases of 6.12
    after: int = 0
    device: str = ""
    iommu: str = "intel"
    scenario: str = ""  # of a plain run; no other is run, to save time
    cause: str = ""  # a pattern for its id
    says: str = ""
    missed: str = ""
    set_aside: str = ""


class History(BaseModel):
    releases: list[int]
    fixes: list[Fix] = Field(alias="fix")

    def around(self, fix: Fix) -> tuple[int, int]:
        before = max(each for each in self.releases if each < fix.first_in)
        return before, fix.after or min(each for each in self.releases if each >= fix.first_in)


def load() -> History:
    return History.model_validate(tomllib.loads(Path(__file__).with_name("fixes.toml").read_text()))


def kernel(release: int) -> Path:
    pattern = rf"linux-image-6\.12\.{release}\+deb12-amd64"
    suite = "bookworm-backports" if release <= LAST_BACKPORT else None
    folder = files.entry("test-packages", files.key(pattern), lambda to: debian.download(pattern, to, suite))
    return next(folder.glob("*.deb"))


@cache
def _run(release: int, device: str, iommu: str, scenario: str) -> Results:
    out = OUT / f"{release}.{device}.{iommu}.{scenario}"
    options = {"--kernel": kernel(release), "-d": device, "--iommu": iommu, "-k": scenario, "--out": out}
    (out / store.FILE).unlink(missing_ok=True)
    words = [str(word) for pair in options.items() for word in pair]
    ran = subprocess.run(
        [sys.executable, "-m", "dmagate", "run", "-p", "strict", *words], capture_output=True, text=True
    )
    if not (out / store.FILE).is_file():
        raise SetupError(f"{out} was not run:\n{ran.stdout}{ran.stderr}")
    return store.load(out)


def _finding(fix: Fix, release: int) -> Breach | None:
    """A bug may break its guest. But only a run that was judged shows that a cause is absent."""
    results = _run(release, fix.device, fix.iommu, fix.scenario)
    found = next((each for each in results.causes if fnmatchcase(each.id, fix.cause) and fix.says in each.title), None)
    if not found and (doubtful := [cell for cell in results.cells if cell.verdict not in JUDGED]):
        raise SetupError(f"{doubtful[0].id} could not be judged on 6.12.{release}: {doubtful[0].reason}")
    return found


def judge(fix: Fix, before: int, after: int) -> tuple[str, str]:
    if not fix.cause:
        return ("set aside", fix.set_aside) if fix.set_aside else ("missed", fix.missed)
    if not (finding := _finding(fix, before)):
        return "LOST", f"6.12.{before} has no cause {fix.cause}"
    if _finding(fix, after):
        return "LOST", f"6.12.{after} still has the cause {finding.id}"
    return "told apart", f"6.12.{before} has {finding.id}, and 6.12.{after} does not\n    {finding.title}"


def main(words: list[str]) -> bool:
    """With words, only the fixes whose subjects have one of them."""
    history, counts = load(), Counter[str]()
    for fix in history.fixes:
        if not words or any(word in fix.subject for word in words):
            outcome, reason = judge(fix, *history.around(fix))
            counts[outcome] += 1
            print(f"{outcome:10}  6.12.{fix.first_in:<3}  {fix.subject}\n    {reason}", flush=True)
    print(f"dmagate tells apart {counts['told apart']} of {counts.total() - counts['set aside']} fixes")
    return not counts["LOST"]


if __name__ == "__main__":
    try:
        sys.exit(not main(sys.argv[1:]))
    except SetupError as error:
        sys.exit(f"history: {error}")
