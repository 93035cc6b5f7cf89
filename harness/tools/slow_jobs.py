"""Runs the slow tests, job by job. A job that has passed on the same code is not run again."""

import argparse
import ast
import subprocess
import sys
import time
import tomllib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from dmagate.host import cache, commands, paths
from dmagate.host.files import write_atomically

TESTS = paths.ROOT / "harness/tests"
FOLDER = TESTS / "slow"
OUT = paths.ROOT / "dmagate-out/slow"
CODE = ("attacks", "guest-kernel", "harness", "malicious-nic", "qemu-patches", "results", "pyproject.toml")
BUILD_KERNELS = Path(__file__).with_name("build_kernels.py")
KERNEL_MINUTES = 6


@dataclass(frozen=True)
class Job:
    name: str
    minutes: int
    workers: int = 1
    builds: str = ""
    packages: Sequence[str] = ()
    kernels: Sequence[str] = ()

    @property
    def minutes_alone(self) -> int:
        return self.minutes + KERNEL_MINUTES * len(self.kernels)

    @property
    def file(self) -> Path:
        return FOLDER / f"test_{self.name.replace('-', '_')}.py"

    @property
    def summary(self) -> str:
        return (ast.get_docstring(ast.parse(self.file.read_text())) or "").partition("\n")[0]

    @property
    def key(self) -> str:
        """Of all but the files of the jobs that it does not import. The manual counts if the job reads it."""
        text = self.file.read_text()
        others = {file for file in FOLDER.glob("test_*.py") if file != self.file and file.stem not in text}
        tops = [paths.ROOT / name for name in (*CODE, *(["docs"] if "docs/" in text else []))]
        files = [file for top in tops for file in (cache.files_in(top) if top.is_dir() else [top])]
        return cache.key(*(file for file in files if file not in others))

    def _record(self, key: str) -> Path:
        return cache.root() / "slow-jobs" / f"{self.name}-{key}"

    @property
    def passed(self) -> str:
        record = self._record(self.key)
        return record.read_text() if record.exists() else ""

    def run(self, arguments: Sequence[str]) -> bool:
        """Arguments may leave tests out, so a pass with them is not recorded."""
        key, started = self.key, time.monotonic()
        install = ["sh", str(paths.ROOT / "harness/tools/install-packages.sh"), *self.packages]
        if self.packages and subprocess.run(install).returncode:
            return False
        OUT.mkdir(parents=True, exist_ok=True)
        options = [f"--basetemp={OUT / self.name}", f"-n{self.workers if self.workers > 1 else 0}", *arguments]
        if subprocess.run([sys.executable, "-m", "pytest", self.file, *options], cwd=paths.ROOT).returncode:
            return False
        if not arguments:
            write_atomically(self._record(key), f"passed in {(time.monotonic() - started) / 60:.1f} minutes".encode())
        return True


def load() -> dict[str, Job]:
    return {name: Job(name, **table) for name, table in tomllib.loads((FOLDER / "jobs.toml").read_text()).items()}


def show(jobs: Sequence[Job]) -> None:
    for job in jobs:
        print(f"{job.name:20} {job.passed or f'about {job.minutes_alone} minutes'}\n    {job.summary}")
        if builds := "; ".join(filter(None, [*job.kernels, job.builds])):
            print(f"    Builds: {builds}")


@contextmanager
def building_ahead(jobs: Sequence[Job]) -> Iterator[None]:
    """Guests often wait, which leaves a core idle. A job builds for itself whatever this has not, or has failed to."""
    if not (kernels := [name for job in jobs for name in job.kernels]):
        yield
        return
    OUT.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, str(BUILD_KERNELS), *kernels]
    with (
        (OUT / "kernels.log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=commands.die_with_parent) as process,
    ):
        try:
            yield
        finally:
            process.kill()


def run(jobs: Sequence[Job], arguments: Sequence[str] = (), *, again: bool = False) -> bool:
    """A job that fails does not keep the later ones from running."""
    failed, due = [], [job for job in jobs if again or arguments or not job.passed]
    with building_ahead(due[1:]):
        for job in due:
            print(f"{job.name}: running, for at most about {job.minutes_alone} minutes", flush=True)
            if not job.run(arguments):
                failed.append(job)
    for job in jobs:
        print(
            f"{job.name}: {f'FAILED; its files are in {OUT / job.name}' if job in failed else job.passed or 'passed'}"
        )
    return not failed


def main() -> int:
    known, words = load(), sys.argv[1:]
    cut = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, epilog="What follows -- goes to pytest.")
    parser.add_argument("names", nargs="*", metavar="JOB", help="default: all")
    parser.add_argument("--list", action="store_true", help="show the jobs, and which have passed")
    parser.add_argument("--again", action="store_true", help="also run those that have passed")
    given = parser.parse_args(words[:cut])
    if unknown := [name for name in given.names if name not in known]:
        parser.error(f"there is no job '{unknown[0]}'. Choose from {', '.join(known)}.")
    jobs = [known[name] for name in given.names or known]
    if given.list:
        show(jobs)
        return 0
    return 0 if run(jobs, words[cut + 1 :], again=given.again) else 1


if __name__ == "__main__":
    sys.exit(main())
