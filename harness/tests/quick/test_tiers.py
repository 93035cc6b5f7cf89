"""The machinery of the tests themselves."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import slow_jobs


def test_every_test_is_in_a_tier_and_every_slow_file_is_a_job():
    files, jobs = list(slow_jobs.TESTS.rglob("test_*.py")), slow_jobs.load().values()
    assert {file.parent.name for file in files} == {"quick", "guests", "slow", "soak"}
    assert {file for file in files if file.parent.name == "slow"} == {job.file for job in jobs}
    assert all(job.summary and job.minutes <= 30 for job in jobs) and sum(job.minutes for job in jobs) <= 180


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
