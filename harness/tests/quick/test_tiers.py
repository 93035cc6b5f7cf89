"""The machinery of the tests themselves."""

import os
import runpy
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import slow_jobs

from dmagate.builds import linux


def test_every_test_is_in_a_tier_and_every_slow_file_is_a_job():
    files, jobs = list(slow_jobs.TESTS.rglob("test_*.py")), slow_jobs.load().values()
    assert {file.parent.name for file in files} == {"quick", "guests", "slow", "soak"}
    assert {file for file in files if file.parent.name == "slow"} == {job.file for job in jobs}
    assert all(job.summary and job.minutes_alone <= 30 for job in jobs) and sum(job.minutes for job in jobs) <= 180


def test_the_slow_tests_can_be_collected():
    command = [sys.executable, "-m", "pytest", "--setup-plan", "-qq", "-pno:cacheprovider", "slow", "soak"]
    done = subprocess.run(command, cwd=slow_jobs.TESTS, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


def test_the_fence_holds_here_and_in_a_child(fence, tmp_path):
    (qemu := tmp_path / "qemu-system-x86_64").symlink_to("/bin/true")
    with pytest.raises(PermissionError, match="a quick test may not start qemu"):
        subprocess.run([qemu])
    assert subprocess.run([sys.executable, "-c", f"import subprocess; subprocess.run([{str(qemu)!r}])"]).returncode
    assert fence.read_text().splitlines() == [f"start {qemu.name}"] * 2
    fence.write_text("")


def test_only_a_job_that_has_passed_whole_on_this_code_is_left_out(tmp_path, monkeypatch, inject):
    ran, failing = [], {"fuzz"}

    def pytest_(_, command, **options):
        ran.append(name := command[3].stem.removeprefix("test_"))
        return SimpleNamespace(returncode=name in failing)

    def runs(*arguments):
        ran.clear()
        return slow_jobs.run([slow_jobs.Job("fuzz", 1), slow_jobs.Job("tiny", 1)], arguments), ran

    inject(subprocess, "run", pytest_)
    monkeypatch.setattr(slow_jobs, "OUT", tmp_path / "out")
    monkeypatch.setattr(slow_jobs, "CODE", [code := tmp_path / "code"])
    code.write_text("one")
    assert runs() == (False, ["fuzz", "tiny"])
    failing.clear()
    assert runs("-k", "a_part") == (True, ["fuzz", "tiny"])
    assert runs() == (True, ["fuzz"])
    assert runs() == (True, [])
    code.write_text("two")
    assert runs() == (True, ["fuzz", "tiny"])


def test_later_jobs_kernels_are_built_meanwhile_and_no_longer(tmp_path, monkeypatch, inject):
    told, builder = tmp_path / "out/kernels.log", tmp_path / "builder.py"
    builder.write_text("import os, signal, sys; print(os.getpid(), *sys.argv[1:], flush=True); signal.pause()")

    def once_the_builder_runs(*_):
        while not told.read_text().endswith("\n"):
            time.sleep(0.01)
        return True

    inject(slow_jobs.Job, "run", once_the_builder_runs)
    monkeypatch.setattr(slow_jobs, "OUT", told.parent)
    monkeypatch.setattr(slow_jobs, "CODE", [])
    monkeypatch.setattr(slow_jobs, "BUILD_KERNELS", builder)
    assert slow_jobs.run([slow_jobs.Job("fuzz", 1, kernels=["a"]), slow_jobs.Job("tiny", 1, kernels=["b", "c"])])
    pid, *asked = told.read_text().split()
    assert asked == ["b", "c"]
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_each_jobs_kernels_have_their_fragments(monkeypatch, inject):
    names, built, policies = [name for job in slow_jobs.load().values() for name in job.kernels], [], []
    inject(os, "sched_setscheduler", lambda _, pid, policy, parameter: policies.append(policy))
    inject(linux, "build", lambda _, flavour, reference: built.append(flavour))
    monkeypatch.setattr(sys, "argv", ["", *names])
    runpy.run_path(str(slow_jobs.BUILD_KERNELS), run_name="__main__")
    assert (len(built), policies) == (len(names), [os.SCHED_IDLE]) and None in built
    assert all((linux.CONFIGS / f"{name}.config").exists() for each in filter(None, built) for name in each.split("+"))
