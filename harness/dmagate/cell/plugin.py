"""The pytest plugin that turns jobs into test items. It runs in every worker."""

import io
import os
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any, NoReturn
from unittest.mock import patch

import pytest

from dmagate.cell.work import Work, Worker, Workers
from dmagate.errors import SetupError
from dmagate.host import cache, commands, streams

WORK = pytest.StashKey[Work]()
WORKERS = pytest.StashKey[Workers]()  # only in the process that collects the results
RESULT = "dmagate_result"


def _exit(status: int, pid: int = os.getpid(), real: Callable[[int], NoReturn] = os._exit) -> NoReturn:
    """With one job, a scenario runs in the process whose exit code is the gate's."""
    if os.getpid() != pid:
        real(status)
    raise RuntimeError(f"os._exit({status}) was called")


class Jobs(pytest.Collector):
    def __init__(self, *, work: Work, **arguments: Any) -> None:
        super().__init__(**arguments)
        workers = self.config.stash.get(WORKERS, Workers())
        self.work, self.worker = work, Worker(work.setup, workers.guests)
        _ = self.worker.scenarios  # so that a file that does not load stops the run before any boot
        self.config.add_cleanup(self.worker.guests.discard)

    def collect(self) -> Iterator[pytest.Item]:
        for number, job in enumerate(self.work.jobs):
            item = JobItem.from_parent(self, name=str(number), jobs=self)
            item.add_marker(pytest.mark.xdist_group(job.boot))
            yield item


class JobItem(pytest.Item):
    def __init__(self, *, jobs: Jobs, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._jobs = jobs

    def runtest(self) -> None:
        number = int(self.name)
        with patch.object(os, "_exit", _exit):
            self.user_properties.append((RESULT, (number, self._jobs.work.jobs[number].run(self._jobs.worker))))


def _path(text: str) -> Path:
    return Path(text)


class _Pickler(pickle.Pickler):
    """Another host may have another Python, and the module that holds Path differs between versions."""

    def reducer_override(self, thing: object) -> Any:
        return (_path, (str(thing),)) if isinstance(thing, PurePath) else NotImplemented


def pickled(work: Work) -> bytes:
    _Pickler(file := io.BytesIO(), protocol=5).dump(work)
    return file.getvalue()


def _work(config: pytest.Config) -> Work:
    if not (sent := getattr(config, "workerinput", None)):
        return config.stash[WORK]
    commands.die_with_parent()
    commands.collect_garbage_rarely()
    streams.harden()
    work: Work = pickle.loads(sent["dmagate_work"])
    if work.harness != cache.harness_key():
        raise SetupError("a worker runs another version of dmagate")
    return replace(work, setup=work.setup.unpack(sent["dmagate_files"])) if "dmagate_files" in sent else work


def pytest_collection(session: pytest.Session) -> bool:
    jobs = Jobs.from_parent(session, name="jobs", nodeid="jobs", work=_work(session.config))
    session.items = list(jobs.collect())
    session.testscollected = len(session.items)
    session.config.hook.pytest_collection_modifyitems(session=session, config=session.config, items=session.items)
    session.config.hook.pytest_collection_finish(session=session)
    return True
