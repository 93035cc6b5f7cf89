"""Drives pytest and pytest-xdist, from the process that collects the results."""

import io
import os
import signal
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from typing import Any
from unittest.mock import patch

import pytest

from dmagate.cell import plugin
from dmagate.cell.work import Stop, Work, Workers
from dmagate.errors import SetupError
from dmagate.host import commands

# Nothing of the user's own pytest set-up may change which cells run.
ISOLATED = [
    f"--config-file={os.devnull}",
    "--noconftest",
    "--disable-plugin-autoload",
    "--assert=plain",
    "--capture=no",
    "-q",
    "--tb=short",
]
ISOLATED += [
    f"-pno:{name}" for name in ("cacheprovider", "tmpdir", "logging", "faulthandler", "warnings", "unraisableexception")
]
ENVIRONMENT = {"PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}


class _Controller:
    def __init__(self, work: Work, workers: Workers, deliver: Callable[[Any], None]) -> None:
        self._work, self._workers, self._deliver = work, workers, deliver
        self.error: Exception | None = None
        self.interrupted = False
        self._local: list[int] = []  # the workers' process ids

    def pytest_configure(self, config: pytest.Config) -> None:
        config.stash[plugin.WORK] = self._work
        config.stash[plugin.WORKERS] = self._workers

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["dmagate_work"] = plugin.pickled(self._work)
        if not node.gateway.spec.popen:
            node.workerinput["dmagate_files"] = self._work.setup.pack()

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_newgateway(self, gateway: Any) -> None:
        if gateway.spec.popen:
            self._local.append(gateway.remote_exec("import os; channel.send(os.getpid())").receive())

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self.interrupted = excinfo.type is KeyboardInterrupt  # pytest-xdist reports a lost worker by a subclass
        for pid in self._local:  # or it waits for each to finish its boot
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent = dict(report.user_properties).get(plugin.RESULT)
        if report.when == "call" and isinstance(sent, tuple):
            report.user_properties.clear()  # pytest keeps every report
            try:
                self._deliver(self._work.jobs[sent[0]].receive(sent[1]))
            except (SetupError, OSError, Stop) as error:
                self.error = error
                pytest.exit(str(error))


def run(work: Work, workers: Workers, deliver: Callable[[Any], None]) -> None:
    here = min(workers.jobs, len({job.boot for job in work.jobs}))
    arguments = [*ISOLATED, "-p", plugin.__name__, "-p", "xdist.plugin"]
    if here > 1 or workers.gateways:
        arguments += [
            "--dist=loadgroup",
            "--no-loadscope-reorder",
            "--max-worker-restart=0",
            *["--tx=popen"] * here,
            *(f"--tx={each}" for each in workers.gateways),
        ]

    controller = _Controller(work, workers, deliver)
    with (
        patch.dict(os.environ, ENVIRONMENT),
        redirect_stdout(io.StringIO()) as printed,
    ):
        status = pytest.main(arguments, plugins=[controller])
    if controller.error:
        raise controller.error
    if controller.interrupted:
        raise KeyboardInterrupt
    if status != pytest.ExitCode.OK:
        shortage, said = commands.memory_shortage(), printed.getvalue().splitlines()
        raise SetupError("\n".join(["a worker failed:", *([*said[-3:], shortage] if shortage else said[-12:])]))
