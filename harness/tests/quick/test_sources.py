import lzma
import subprocess
import sys
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from dmagate.builds import linux
from dmagate.builds.tree import BuildTree
from dmagate.errors import SetupError, UsageError
from dmagate.host import cache
from dmagate.sources import origin, saving, series, worktree
from dmagate.sources.changes import CHANGES, FIXES, Changes
from dmagate.sources.commits import AUTHOR, BASE

PATCH = """From: A <a@example.invalid>
Subject: [PATCH] change it

Because.

New-file: new.c
---
diff --git a/old.c b/old.c
--- a/old.c
+++ b/old.c
@@ -1 +1 @@
-upstream
+patched
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DMAGATE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tree(tmp_path):
    folder = tmp_path / "linux-6.12.1"
    folder.mkdir()
    files = {"Makefile": "VERSION = 6\nPATCHLEVEL = 12\nSUBLEVEL = 1\n", "old.c": "upstream\n"}
    for name, text in (files | dict.fromkeys(origin.MARKERS.values(), "marker\n")).items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def changes(tmp_path):
    for name, text in (("patches/0001-change-it.patch", PATCH), ("src/new.c", "ours\n")):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    return Changes(tmp_path / "patches", tmp_path / "src")


@pytest.fixture
def release(tmp_path, tree, monkeypatch):
    """A tarball on a local server, signed in both projects' ways."""
    served, home = tmp_path / "served", tmp_path / "gpg"
    served.mkdir()
    home.mkdir(mode=0o700)
    with tarfile.open(served / "x.tar", "w") as archive:
        archive.add(tree, tree.name)
    (served / "x.tar.xz").write_bytes(lzma.compress((served / "x.tar").read_bytes()))
    for words in (
        "--passphrase= --quick-generate-key test@example.invalid ed25519",
        "--armor --output keys.asc --export",
        "--armor --output x.tar.sign --detach-sign x.tar",
        "--output x.tar.xz.sig --detach-sign x.tar.xz",
    ):
        subprocess.run(["gpg", "--homedir", home, "--batch", *words.split()], cwd=served, check=True)
    subprocess.run(["gpgconf", "--homedir", home, "--kill", "all"], check=True)

    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        for project in ("LINUX", "MAINLINE", "QEMU"):
            monkeypatch.setenv(f"DMAGATE_{project}_SOURCE", f"http://127.0.0.1:{server.server_port}/x.tar.xz")
        monkeypatch.setenv("DMAGATE_KEYS", str(served / "keys.asc"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield served / "x.tar.xz"
        server.shutdown()


def unpacked(project, folder):
    folder.mkdir()
    origin.find(project).unpack(folder)
    return (folder / "old.c").read_text()


@pytest.mark.parametrize("project", ["linux", "mainline", "qemu"])
def test_an_upstream_tarball_is_verified_and_fetched_once(release, tmp_path, project):
    assert unpacked(project, tmp_path / "first") == "upstream\n"
    release.unlink()
    assert unpacked(project, tmp_path / "again") == "upstream\n"
    assert str(source := origin.find(project)) == f"x.tar.xz (digest {source.key})"


@pytest.mark.parametrize("project", ["linux", "mainline", "qemu"])
def test_a_changed_tarball_or_a_strangers_key_is_refused(release, monkeypatch, project):
    with monkeypatch.context() as patched, pytest.raises(SetupError, match="No public key"):
        patched.delenv("DMAGATE_KEYS")
        origin.find(project)
    release.write_bytes(lzma.compress(b"something else"))
    with pytest.raises(SetupError, match="BAD signature"):
        origin.find(project)


def test_the_users_own_folder_or_tarball(release, tree, tmp_path, monkeypatch):
    for number, path in enumerate((release, tree)):
        monkeypatch.setenv("DMAGATE_LINUX_SOURCE", str(path))
        assert unpacked("linux", tmp_path / str(number)) == "upstream\n"
    before = origin.find("linux").key
    (tree / "Kbuild").unlink()
    assert origin.find("linux").key != before
    with pytest.raises(UsageError, match="does not hold a linux source tree"):
        unpacked("linux", tmp_path / "other")


def test_applying_again_touches_only_what_changed(tree, changes, tmp_path):
    changes.apply(tree, tmp_path / "originals")
    assert ((tree / "old.c").read_text(), (tree / "new.c").read_text()) == ("patched\n", "ours\n")
    untouched, key = (tree / "old.c").stat().st_ino, changes.key

    (changes.overlay / "new.c").write_text("edited\n")
    changes.apply(tree, tmp_path / "originals")
    assert ((tree / "old.c").stat().st_ino, (tree / "new.c").read_text()) == (untouched, "edited\n")
    assert changes.key != key

    for file in (*changes.patches, changes.overlay / "new.c"):
        file.unlink()
    changes.apply(tree, tmp_path / "originals")
    assert ((tree / "old.c").read_text(), (tree / "new.c").exists()) == ("upstream\n", False)


def test_a_patch_that_does_not_apply_is_named_with_the_version(tree, changes, tmp_path):
    (tree / "old.c").write_text("moved on\n")
    with pytest.raises(SetupError, match=r"0001-change-it.patch does not apply to Linux 6\.12\.1") as raised:
        changes.apply(tree, tmp_path / "originals")
    assert "set DMAGATE_LINUX_SOURCE to `upstream`" in str(raised.value)


def test_edits_in_a_work_tree_come_back_and_export(tree, changes, tmp_path, monkeypatch):
    monkeypatch.setitem(CHANGES, "linux", changes)
    source, work = origin.Source("linux", tree, "key"), tmp_path / "work"
    worktree.check_out(source, changes, work)
    for name in ("old.c", "new.c"):
        (work / name).write_text(f"edited {name}\n")
    subprocess.run(["git", *AUTHOR, "commit", "-qa", "--amend", "--no-edit"], cwd=work, check=True)
    saving.save("linux", work)
    assert (changes.overlay / "new.c").read_text() == "edited new.c\n"
    assert "+edited old.c" in changes.patches[0].read_text()
    assert "edited new.c" not in changes.patches[0].read_text()

    worktree.export(source, changes, tmp_path / "series")
    subprocess.run(["git", "reset", "-q", "--hard", BASE], cwd=work, check=True)
    subprocess.run(["git", *AUTHOR, "am", *(tmp_path / "series").iterdir()], cwd=work, check=True)
    assert [(work / name).read_text() for name in ("old.c", "new.c")] == ["edited old.c\n", "edited new.c\n"]


def test_a_second_tree_shares_the_files_that_its_patches_name(tree, changes, tmp_path, monkeypatch):
    (changes.overlay / "unnamed.c").write_text("only the first tree's\n")
    second = replace(changes, overlay=tmp_path / "second", shared=changes.overlay)
    second.overlay.mkdir()
    monkeypatch.setitem(CHANGES, "linux", second)
    work, key = tmp_path / "work", second.key
    worktree.check_out(origin.Source("linux", tree, "key"), second, work)
    for name in ("new.c", "own.c"):
        (work / name).write_text("edited\n")
    subprocess.run(["git", "add", "own.c"], cwd=work, check=True)
    subprocess.run(["git", *AUTHOR, "commit", "-qa", "--amend", "--no-edit"], cwd=work, check=True)
    saving.save("linux", work)
    assert [file.name for file in second.overlay.iterdir()] == ["own.c"]
    assert sorted(file.name for file in changes.overlay.iterdir()) == ["new.c", "unnamed.c"]

    second.apply(tree, tmp_path / "originals")
    assert [(tree / name).read_text() for name in ("new.c", "own.c")] == ["edited\n"] * 2
    assert not (tree / "unnamed.c").exists()
    saved = second.key
    (changes.overlay / "new.c").write_text("again\n")
    assert len({key, saved, second.key}) == 3


def test_a_series_has_its_own_patches_and_a_cover_letter(tree, changes, tmp_path):
    other = PATCH.replace("change it", "mark it").replace("New-file: new.c\n", "").replace("old.c", "Kbuild")
    (changes.patch_folder / "0002-mark-it.patch").write_text(other.replace("-upstream", "-marker"))
    (changes.patch_folder / "series.toml").write_text('[one]\npatches = ["mark-*"]\ncover = "Mark\\n\\nWhy."')
    worktree.export(origin.Source("linux", tree, "key"), changes, tmp_path / "out", series.named(changes, "one"))
    cover, patch = (file.read_text() for file in sorted((tmp_path / "out").iterdir()))
    assert "Subject: [PATCH 0/1] Mark\n\nWhy.\n" in cover
    assert "Subject: [PATCH 1/1] mark it" in patch
    with pytest.raises(UsageError, match=r"'two' is not one of this project's \(one\)"):
        series.named(changes, "two")
    with pytest.raises(SetupError, match="not exactly one"):
        series.Series(["*-it*"], "").among(changes.patches)


@pytest.mark.parametrize("project", ["linux", "mainline"])
def test_both_kernels_have_both_series(project):
    found = {name: each.among(CHANGES[project].patches) for name, each in series.of(CHANGES[project]).items()}
    assert found.keys() - {"fixes"} == {"dmapool", "damn"}
    assert not set(found["dmapool"]) & set(found["damn"])


def test_each_fix_belongs_to_a_bug_and_to_the_series():
    fixes = series.named(CHANGES["mainline"], "fixes").among(CHANGES["mainline"].patches)
    assert set(FIXES.glob("*.patch")) <= set(fixes) and len(set(fixes)) == len(fixes)
    assert all("Signed-off-by" not in fix.read_text() for fix in fixes)


def test_an_object_has_the_file_that_it_includes_now(tmp_path):
    (tmp_path / "Makefile").write_text("piggy.o: piggy.S\n\t$(CC) -Wp,-MMD,piggy.d -c $< -o $@\n")
    (tmp_path / "piggy.S").write_text('.incbin "kernel"\n')
    for kernel in (b"the first kernel", b"the other kernel"):
        (tmp_path / "kernel").write_bytes(kernel)
        BuildTree(tmp_path / "tree", tmp_path).run("packing", ["make", "-B", linux.compiler_variable()])
        assert kernel in (tmp_path / "piggy.o").read_bytes()


def test_an_interrupted_entry_is_not_kept():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.entry("kind", "name", interrupted)
    assert [path.name for path in cache.entry("kind", "name", lambda to: (to / "whole").touch()).iterdir()] == ["whole"]


def test_runs_that_share_the_cache_build_once():
    script = """
import os, time
from dmagate.host import cache
def make(folder):
    time.sleep(1.5)
    (folder / "maker").write_text(str(os.getpid()))
print((cache.entry("kind", "name", make) / "maker").read_text())"""
    runs = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    makers = {int(run.communicate()[0]) for run in runs}
    assert len(makers) == 1
    assert makers <= {run.pid for run in runs}
