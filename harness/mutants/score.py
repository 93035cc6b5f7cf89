"""Plants small regressions in the reference kernel, and counts those that the gate catches.

Exits 1 if one is not caught, unless it is known to have no effect or to be missed.
"""

import argparse
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from pathlib import Path

from dmagate.errors import SetupError, UsageError
from dmagate.gate.cases import Exit
from dmagate.host import commands
from dmagate.scenarios import catalogue
from mutants import building, planting, regressions, summary
from mutants.judging import Judge, Outcome, stages_of
from mutants.regressions import Regression


def choose(known: Sequence[Regression], patterns: Sequence[str], half: str | None) -> list[Regression]:
    known = [each for each in known if each.half in ([half] if half else regressions.HALVES)]
    for pattern in patterns or ["*"]:
        if not any(fnmatchcase(each.name, pattern) for each in known):
            raise UsageError(f"no regression{f' of the {half} half' if half else ''} matches '{pattern}'")
    return [each for each in known if any(fnmatchcase(each.name, pattern) for pattern in patterns or ["*"])]


def score(judge: Judge, chosen: Sequence[Regression], jobs: int, out: Path) -> Exit:
    outcomes: list[Outcome] = []
    summary.save(outcomes, len(chosen), out)  # an earlier score must not outlive a killed run
    with ThreadPoolExecutor(jobs) as pool:
        try:
            for outcome in pool.map(judge, chosen):
                outcomes.append(outcome)
                print(summary.line(outcome), flush=True)
                summary.save(outcomes, len(chosen), out)
        finally:
            pool.shutdown(cancel_futures=True)
    print(*summary.ending(outcomes), sep="\n")
    return Exit.PASSED if all(each.as_known for each in outcomes) else Exit.FAILED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="NAME-PATTERN", help="as in a shell; default: all")
    parser.add_argument("--half", choices=regressions.HALVES)
    parser.add_argument("-j", "--jobs", type=int, default=commands.cores(), help="runs at a time; default: one a core")
    parser.add_argument("--out", type=Path, default=Path("dmagate-out/mutants"), help="default: %(default)s")
    parser.add_argument("--fail-fast", action="store_true", help="end each run at its first failure, which is sooner")
    given = parser.parse_args()
    if given.jobs < 1:
        parser.error("--jobs must be at least 1")
    try:
        known = regressions.load()
        chosen = choose(known, given.patterns, given.half)
        sources = building.originals(planting.files_of(known)).values()
        stages = stages_of(catalogue.load(()))
        judge = Judge(building.build(known).parts, stages, given.out, sources, fail_fast=given.fail_fast)
        return score(judge, chosen, given.jobs, given.out)
    except (UsageError, SetupError, OSError) as error:
        print(f"mutants: {error}", file=sys.stderr)
        return Exit.USAGE if isinstance(error, UsageError) else Exit.CANNOT_JUDGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


if __name__ == "__main__":
    sys.exit(main())
