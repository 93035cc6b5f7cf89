"""`dmagate tree` on small upstream trees, and the form of the project's own patches and C files."""

import re
import runpy
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from dmagate.cli import trees
from dmagate.errors import SetupError, UsageError
from dmagate.host import paths
from dmagate.sources.changes import CHANGES, NEW_FILE, Changes

LINES = "".join(f"line {number}\n" for number in range(1, 31))
ONE, TWO, THREE = "patches/0001-one.patch", "patches/0002-by-another-name.patch", "patches/0020-three.patch"


def patch(subject, line, *new_files, file="old.c"):
    trailers = "".join(f"New-file: {name}\n" for name in new_files)
    return (
        f"From: A <a@example.invalid>\nSubject: [PATCH] {subject}\n\nBecause.\n\n{trailers}---\n"
        f"--- a/{file}\n+++ b/{file}\n@@ -{line - 1},3 +{line - 1},3 @@\n"
        f" line {line - 1}\n-line {line}\n+{subject}\n line {line + 1}\n"
    )


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode("latin-1"))


def contents(folder):
    return {str(file.relative_to(folder)): file.is_file() and file.read_bytes() for file in folder.rglob("*")}


class Bench:
    def __init__(self, folder):
        self.ours, self.work, self.upstream = folder / "ours", folder / "work", folder / "upstream"

    def git(self, *words):
        command = ["git", "-c", "user.name=B", "-c", "user.email=b@example.invalid", *words]
        return subprocess.run(command, cwd=self.work, check=True, capture_output=True, text=True).stdout

    def commit(self, files, *options):
        write(self.work, {name: text for name, text in files.items() if text is not None})
        for name in (name for name, text in files.items() if text is None):
            (self.work / name).unlink()
        self.git("add", "--all")
        self.git("commit", *(options or ("--amend", "--no-edit")))

    def at(self, back, files, *options):
        """Amend an earlier commit, or add one after it, and put the later ones on top."""
        branch, old = self.git("branch", "--show-current").strip(), self.git("rev-parse", f"HEAD~{back}").strip()
        self.git("checkout", old)
        self.commit({name: edit((self.work / name).read_text()) for name, edit in files.items()}, *options)
        self.git("rebase", "--onto", "HEAD", old, branch)

    def check_out(self, project="linux"):
        trees.checkout(project, self.work)

    def save(self, project="linux"):
        """Returns the files that it has touched."""
        before = contents(self.ours)
        trees.save(project, self.work)
        after = contents(self.ours)
        return {name for name in before | after if before.get(name) != after.get(name)}

    def refused(self, match, project="linux", error=UsageError):
        before = contents(self.ours)
        with pytest.raises(error, match=match):
            trees.save(project, self.work)
        assert contents(self.ours) == before

    def forget(self):
        """Leave what version 0.1.0 made."""
        (self.work / ".git/dmagate.json").unlink(missing_ok=True)

    def assert_comes_back(self, project="linux"):
        def state():
            return self.git("log", "--format=%s%n%b"), self.git("rev-parse", "HEAD^{tree}")

        saved = state()
        shutil.rmtree(self.work)
        self.check_out(project)
        assert state() == saved


@pytest.fixture
def bench(tmp_path, monkeypatch):
    made = Bench(tmp_path)
    makefile = "VERSION = 6\nPATCHLEVEL = 12\nSUBLEVEL = 1\n"
    write(made.upstream, {"Makefile": makefile, "Kbuild": "marker\n", "old.c": LINES})
    write(made.ours, {ONE: patch("one", 5, "a.c"), TWO: patch("two", 15), THREE: patch("three", 25, "sub/b.c")})
    write(made.ours, {"src/a.c": LINES, "src/sub/b.c": "caf\xe9\r\n"})
    write(made.ours, {"next/patches/0001-one.patch": patch("one", 5, "a.c", "own.c"), "next/src/own.c": "own\n"})
    monkeypatch.setitem(CHANGES, "linux", Changes(made.ours / "patches", made.ours / "src"))
    mainline = Changes(made.ours / "next/patches", made.ours / "next/src", shared=made.ours / "src")
    monkeypatch.setitem(CHANGES, "mainline", mainline)
    for project in ("LINUX", "MAINLINE"):
        monkeypatch.setenv(f"DMAGATE_{project}_SOURCE", str(made.upstream))
    return made


@pytest.fixture(params=["with a record", "without"])
def checked_out(bench, request):
    bench.check_out()
    if request.param == "without":
        bench.forget()
    return bench


@pytest.mark.parametrize("project", ["linux", "mainline"])
def test_a_round_trip_changes_nothing(bench, project):
    bench.check_out(project)
    assert bench.save(project) == bench.save(project) == set()


def test_a_round_trip_keeps_a_bare_diff_that_adds_a_file_or_edits_a_plain_one(bench):
    adding = "--- /dev/null\n+++ b/inline.c\n@@ -0,0 +1 @@\n+inline\n"
    editing = patch("tried", 9, file="a.c").partition("---\n")[2]
    write(bench.ours, {"patches/9998-add.patch": adding, "patches/9999-try.patch": editing})
    bench.check_out()
    assert bench.save() == set()
    bench.commit({"Kbuild": "more\n"}, "-m", "more")
    assert bench.save() == {"patches/9999a-more.patch"}
    bench.assert_comes_back()


def test_the_users_git_settings_do_not_reach_a_patch(bench, tmp_path, monkeypatch):
    write(tmp_path, {"config": "[diff]\nnoprefix\n[format]\nsignOff\ncoverLetter\nsuffix=.txt\n[core]\nautocrlf\n"})
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    bench.check_out()
    bench.commit({"Kbuild": "edited\n"})
    assert bench.save() == {THREE}
    bench.assert_comes_back()


def test_editing_a_commit_rewrites_only_its_patch_though_later_lines_move(checked_out):
    checked_out.at(2, {"old.c": lambda text: "first\nsecond\n" + text})
    assert checked_out.save() == {ONE}
    checked_out.assert_comes_back()


def test_editing_a_new_file_rewrites_only_that(checked_out):
    checked_out.commit({"a.c": "edited\n"})
    assert checked_out.save() == {"src/a.c"}
    checked_out.commit({"a.c": LINES})
    assert checked_out.save() == {"src/a.c"}


def test_a_reworded_commit_keeps_its_file(checked_out):
    checked_out.at(1, {}, "--amend", "-m", "in other words")
    assert checked_out.save() == {TWO}
    checked_out.assert_comes_back()


def test_a_new_commit_renames_no_other(bench):
    bench.check_out()
    for back, name in ((2, "0001a-new"), (1, "0003-newer"), (0, "0021-newest"), (5, "00010-between")):
        bench.at(back, {"Kbuild" if back < 5 else "Makefile": lambda text: text + "more\n"}, "-m", name.split("-")[1])
        assert bench.save() == {f"patches/{name}.patch"}
    bench.assert_comes_back()


def test_a_moved_commit_is_renamed_alone(bench):
    bench.check_out()
    one, two, three = bench.git("rev-list", "--reverse", "-3", "HEAD").split()
    bench.git("reset", "--hard", "dmagate-base")
    bench.git("cherry-pick", two, three, one)
    assert bench.save() == {ONE, "patches/0021-one.patch"}
    bench.assert_comes_back()


def test_a_dropped_commit_takes_its_files_along(checked_out):
    checked_out.git("reset", "--hard", "HEAD~")
    assert checked_out.save() == {THREE, "src/sub/b.c"}


def test_work_in_the_checkout_is_left_alone(bench):
    write(bench.ours, {"src/unnamed.c": "mine\n"})
    bench.check_out()
    write(bench.ours, {"src/a.c": "mine\n", "src/later.c": "mine\n", "patches/0030-mine.patch": patch("mine", 10)})
    write(bench.ours, {TWO: patch("two", 16)})
    (bench.ours / ONE).unlink()
    bench.commit({"Kbuild": "edited\n"})
    assert bench.save() == {THREE}
    bench.commit({"a.c": "theirs\n"})
    bench.refused("src/a.c")


@pytest.mark.parametrize(
    ("mine", "theirs"),
    [
        ("src/a.c", {"a.c": "x"}),
        ("src/sub/b.c", {"sub/b.c": None}),
        ("src/c.c", {"c.c": "x"}),
        (THREE, {"Kbuild": "x"}),
    ],
)
def test_what_changed_on_both_sides_is_refused(checked_out, mine, theirs):
    write(checked_out.ours, {mine: patch("three", 26, "sub/b.c") if mine == THREE else "mine\n"})
    checked_out.commit(theirs | {"harmless.c": "new\n"})
    if mine == "src/sub/b.c" and not (checked_out.work / ".git/dmagate.json").exists():
        assert mine not in checked_out.save()  # it cannot be known to have come from the work tree
    else:
        checked_out.refused(mine)


def test_the_same_change_on_both_sides_is_no_conflict(checked_out):
    write(checked_out.ours, {"src/a.c": "same\n"})
    checked_out.commit({"a.c": "same\n"})
    assert checked_out.save() == set()


def test_a_work_tree_in_no_state_to_save_is_refused(checked_out):
    checked_out.refused("work tree of", "mainline")
    checked_out.commit({"a b.c": "x"})
    checked_out.refused("a b.c")
    checked_out.commit({"a b.c": None})
    checked_out.commit({"c.c": "x"}, "-m", "only new")
    checked_out.refused("edits no upstream file")
    checked_out.git("checkout", "HEAD~2")
    checked_out.refused("on no branch")


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_halfway_writes_nothing(bench, monkeypatch, error):
    bench.check_out()
    bench.commit({"a.c": "edited\n", "new/c.c": "new\n", "sub/b.c": None})
    replace = Path.replace

    def failing(file, target):
        if target == bench.work / ".git/dmagate.json":
            raise error
        return replace(file, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", failing)
        bench.refused(None, error=SetupError if isinstance(error, OSError) else KeyboardInterrupt)
    assert bench.save() == {THREE, "src/a.c", "src/new", "src/new/c.c", "src/sub/b.c"}


def test_mainline_edits_a_shared_file_and_never_takes_one_from_linux(bench):
    bench.check_out("mainline")
    bench.commit({"a.c": "edited\n"})
    assert bench.save("mainline") == {"src/a.c"}
    bench.commit({"a.c": None, "sub/b.c": "mainline's own\n"})
    assert bench.save("mainline") == {"next/patches/0001-one.patch", "next/src/sub", "next/src/sub/b.c"}
    bench.assert_comes_back("mainline")


def test_mainline_keeps_a_shared_file_that_linux_drops(bench):
    bench.check_out()
    bench.git("rebase", "--onto", "dmagate-base", "HEAD~2")
    assert bench.save() == {ONE, "src/a.c", "next/src/a.c"}
    assert (bench.ours / "next/src/a.c").read_text() == LINES


def test_an_export_overwrites_nothing_and_mixes_with_no_other_series(bench, tmp_path):
    write(out := tmp_path / "out", {"notes": "mine\n"})
    trees.export("linux", out)
    trees.export("linux", out)
    assert sorted(contents(out)) == ["0001-one.patch", "0002-two.patch", "0003-three.patch", "notes"]
    write(out, {"0002-two.patch": "edited\n", "0004-stale.patch": "stale\n"})
    before = contents(out)
    with pytest.raises(UsageError, match=r"0002-two\.patch, 0004-stale\.patch"):
        trees.export("linux", out)
    assert contents(out) == before


def test_a_series_that_would_lack_a_file_is_not_exported(bench, tmp_path):
    write(bench.ours, {"src/unnamed.c": "mine\n"})
    with pytest.raises(UsageError, match=r"would lack .*unnamed\.c"):
        trees.export("linux", tmp_path / "out")
    (bench.ours / "src/a.c").unlink()
    with pytest.raises(UsageError, match=r"a\.c, which does not exist"):
        trees.export("linux", tmp_path / "out")


@pytest.mark.parametrize("project", CHANGES)
def test_each_plain_file_belongs_to_exactly_one_patch(project):
    changes = CHANGES[project]
    named = Counter(Path(name) for each in changes.patches for name in NEW_FILE.findall(each.read_text()))
    assert named == Counter(changes.new_files)
    assert all(changes.place_of(name).is_file() for name in named)


def test_each_commit_of_qemu_holds_the_files_that_its_meson_builds_name():
    changes, held = CHANGES["qemu"], set()
    for each in changes.patches:
        new = [Path(name) for name in NEW_FILE.findall(each.read_text())]
        held.update(new)
        builds = {name.parent: changes.place_of(name).read_text() for name in new if name.name == "meson.build"}
        for folder, diff in re.findall(
            r"^\+\+\+ b/(\S+)/meson.build\n((?:[-+ @].*\n(?!\+\+\+))*)", each.read_text(), re.M
        ):
            builds[Path(folder)] = "".join(re.findall(r"^\+.*", diff, re.M))
        for folder, text in builds.items():
            named = re.findall(r"'(\S+?\.c)'", text) + [f"{d}/meson.build" for d in re.findall(r"subdir\('(\w+)", text)]
            assert {folder / name for name in named} <= held, each.name


def test_the_check_for_cycles_sees_calls_and_variables_but_not_namesakes(tmp_path):
    tool = runpy.run_path(str(paths.ROOT / "harness/tools/c_cycles.py"))
    upper = "int first, count = 1;\n\nvoid *\nupper(int a,\n      int b)\n{\n    lower();\n}\n"

    def cycle(body, before=""):
        write(tmp_path, {"upper.c": upper, "lower.c": f"{before}\nvoid lower(void)\n{{\n    {body};\n}}\n"})
        return tool["cycle"](sorted(tmp_path.glob("*.c")))

    assert any("lower.c uses upper of upper.c" in step for step in cycle("upper(1, 2)"))
    assert any("lower.c uses count of upper.c" in step for step in cycle("count++", "extern int count;"))
    assert not cycle("count++", "static int count;")
    assert not cycle('a->upper(b.count, "upper") /* upper() */')
    assert not any(map(tool["cycle"], tool["programs"]()))
