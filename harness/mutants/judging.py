"""Runs the gate on a regression, against a baseline of the same kernel with none selected."""

import shlex
import subprocess
import sys
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from dmagate.gate.cases import Exit
from dmagate.results import store
from mutants.naming import is_named
from mutants.planting import PARAMETER
from mutants.regressions import Regression

RULE_FAMILIES = ("sweep.", "reach.")  # these catch the most, so they run first
EXPOSED_IN_STOCK = ("igb",)  # its baseline fails the gate, and then excuses those exposures
FIRST_LINES = 5
GREEN = (Exit.PASSED, Exit.NOTHING_APPLIES)


class Fate(StrEnum):
    CAUGHT = "caught"
    UNJUDGED = "could not judge"
    SURVIVED = "survived"


@dataclass(frozen=True)
class Ran:
    code: int
    headline: str  # the first line of output, which names the first failing cause or cell, and its weakness
    out: Path
    output: str = ""


@dataclass(frozen=True)
class Outcome:
    regression: Regression
    fate: Fate
    why: str
    runs: Sequence[Ran]
    named: bool = False  # the output has the changed function, or its caller
    named_first: bool = False  # its first lines have

    @property
    def excused(self) -> bool:
        return self.fate is not Fate.CAUGHT and bool(self.regression.no_effect)

    @property
    def as_known(self) -> bool:
        return self.excused or self.fate is (Fate.SURVIVED if self.regression.missed else Fate.CAUGHT)


def stages_of(scenarios: Iterable[str]) -> dict[str, str]:
    """The -k expressions that make up a whole run, by the name of their output folder."""
    names = list(scenarios)
    rules = " or ".join(family for family in RULE_FAMILIES if any(name.startswith(family) for name in names))
    return {"rules": rules, "rest": f"not ({rules})"} if rules else {"all": ""}


class Judge:
    """May be called from several threads. With `fail_fast` the fates are the same, and the output names less."""

    def __init__(
        self,
        kernel: Sequence[Path],
        stages: dict[str, str],
        out: Path,
        sources: Collection[str] = (),
        *,
        fail_fast: bool = False,
    ) -> None:
        self._kernel = [word for part in kernel for word in ("--kernel", str(part))]
        self._stages, self._out, self._sources = stages, out, sources
        self._haste = ["--fail-fast"] if fail_fast else []
        self._baselines: dict[Path, Ran] = {}
        self._locks: dict[Path, threading.Lock] = {}

    def _run(self, out: Path, *options: str) -> Ran:
        command = [sys.executable, "-m", "dmagate", "run", "-j1", *self._kernel, *options, "--out", str(out)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        out.mkdir(parents=True, exist_ok=True)
        (out / "run.log").write_text(f"$ {shlex.join(command)}\n{done.stderr}{done.stdout}")
        said = done.stdout.strip().splitlines()[:1] or done.stderr.strip().splitlines()[-1:]
        return Ran(done.returncode, "".join(said), out, done.stdout)

    def _baseline(self, regression: Regression, stage: str) -> Ran:
        out = self._out / "baselines" / f"{regression.protection}.{regression.device}.{regression.iommu}" / stage
        with self._locks.setdefault(out, threading.Lock()):
            if out not in self._baselines:
                self._baselines[out] = self._run(out, *regression.options, "-k", self._stages[stage])
            return self._baselines[out]

    def __call__(self, regression: Regression) -> Outcome:
        runs, doubts = list[Ran](), list[str]()
        for stage, expression in self._stages.items():
            baseline = self._baseline(regression, stage)
            if baseline.code not in GREEN and not (
                baseline.code == Exit.FAILED and regression.device in EXPOSED_IN_STOCK
            ):
                why = f"with no regression, the gate exits {baseline.code}: {baseline.headline}"
                return Outcome(regression, Fate.UNJUDGED, why, [*runs, baseline])
            ran = self._run(
                self._out / regression.name / stage,
                *(*regression.options, *self._haste, "-k", expression),
                *("--append", f"{PARAMETER}={regression.name}", "--baseline", str(baseline.out / store.FILE)),
            )
            runs.append(ran)
            if ran.code == Exit.FAILED:
                texts = ran.output, "\n".join(ran.output.splitlines()[:FIRST_LINES])
                named = (is_named(regression, text, self._sources) for text in texts)
                return Outcome(regression, Fate.CAUGHT, ran.headline, runs, *named)
            if ran.code not in GREEN:
                doubts.append(f"exit {ran.code}: {ran.headline}")
                if ran.code != Exit.CANNOT_JUDGE:  # a signal or wrong usage, which the next stage would meet too
                    break
        return Outcome(regression, Fate.UNJUDGED if doubts else Fate.SURVIVED, doubts[0] if doubts else "", runs)
