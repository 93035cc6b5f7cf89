"""Damage to the cache."""

import os

import pytest

from dmagate.host import cache, seals


@pytest.fixture
def made(tmp_path, monkeypatch):
    monkeypatch.setenv("DMAGATE_CACHE", str(tmp_path))
    return []


def entry(made, kind="kind"):
    def make(folder):
        made.append(folder)
        (folder / "bin").mkdir()
        (folder / "bin/program").write_text("whole")
        (folder / "bin/program").chmod(0o755)
        (folder / os.fsdecode(b"link\xff")).symlink_to("nowhere")

    return cache.entry(kind, "name", make) / "bin/program"


def overwrite_unseen(file):
    before = file.stat()
    file.write_text("wrong")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


DAMAGE = {
    "changed": overwrite_unseen,
    "cut": lambda file: file.write_text(""),
    "gone": lambda file: file.unlink(),
    "not executable": lambda file: file.chmod(0o644),
    "seal": lambda file: file.parents[1].with_name("name.seal").write_bytes(b"\xff"),
}


@pytest.mark.parametrize("how", DAMAGE)
def test_a_damaged_entry_is_made_again(made, how):
    DAMAGE[how](entry(made))
    assert (entry(made).read_text(), entry(made).stat().st_mode & 0o100, len(made)) == ("whole", 0o100, 2)


def test_an_entry_without_a_seal_is_kept_and_sealed(made, tmp_path):
    entry(made)
    (tmp_path / "kind/name.seal").unlink()
    entry(made).touch()
    overwrite_unseen(entry(made))
    assert len(made) == 1
    assert entry(made).read_text() == "whole"


def test_an_untouched_entry_is_not_read_again(made, monkeypatch):
    monkeypatch.setattr(seals, "SETTLED", -(10**12))
    entry(made)
    monkeypatch.setattr(seals, "sha256", None)
    assert (entry(made).read_text(), len(made)) == ("whole", 1)


def test_a_build_may_change_its_tree(made):
    entry(made, "work/linux").write_text("patched")
    assert entry(made, "work/linux").read_text() == "patched"
