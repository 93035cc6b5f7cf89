"""What --diff reads from a patch, and how the Action makes one."""

import codecs
import difflib
import os
import subprocess
import textwrap
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmagate.errors import UsageError
from dmagate.sources import diffs
from dmagate.sources.outline import OUTSIDE

OLD = """\
#define SIZE 4

static const int table[] = {
	1,
	2};

static int first(int a)
{
	a += 1;
	a += 2;
	a += 3;
	a += 4;
	return a;
}

/*
 * second(b) is next
 */
static __printf(1, 2) void
second(const char *b, ...)
{
	puts("/* b");
out:
	return;
}
EXPORT_SYMBOL(second);
"""


def git(folder, *words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.invalid"]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(
        ["git", *identity, *words], cwd=folder, env=environment, capture_output=True, check=True
    ).stdout


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    git(folder, "init")
    (folder / ".gitattributes").write_text("*.c diff=cpp\n")  # as in Linux
    commit(folder, {"a.c": OLD})
    return folder


def commit(folder, files, message="change"):
    for name, text in files.items():
        (folder / name).unlink() if text is None else (folder / name).write_text(text)
    git(folder, "add", "-A")
    git(folder, "commit", "-m", message)


def read(folder, data):
    (folder / "patch").write_bytes(data)
    return diffs.read([folder / "patch"]).edits


def owners(edits):
    return {edit.owner for edit in edits}


@pytest.mark.parametrize("context", ["-U3", "-W"])
@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        ("a += 4", "a += 5", {"first"}),
        ("a += 1", "a += 5", {"first"}),  # the header quotes the table
        ("\ta += 4;\n", "", {"first"}),
        ("puts(", "printf(", {"second"}),  # and here `first`
        ("/* b", "/* c", {"second"}),
        ("\treturn;", "\tb++;", {"second"}),
        ("const char *b", "char *b", {"second"}),
        ("first(int", "primary(int", {"primary"}),
        ("\n/*\n", "\nint third(void)\n{\n\treturn 3;\n}\n\n/*\n", {"third"}),
        ("\n/*\n", "\n#define MORE(x) \\\n\t(x + 1)\n\n/*\n", {OUTSIDE}),
        ("\ta += 2;\n", "/*\n\ta += 2;\n*/\n", {"first"}),
        ("\ta += 2;\n", "#if 0\n\ta += 2;\n#endif\n", {"first"}),
        ("SIZE 4", "SIZE 8", {OUTSIDE}),
        ("\t1,", "\t3,", {OUTSIDE}),
        ("EXPORT_SYMBOL", "EXPORT_SYMBOL_GPL", {OUTSIDE}),
        ("is next", "comes next", set()),
        ("a += 3;", "a +=\n\t\t3; /* three */\n", set()),
        (OLD[OLD.index("static int first") : OLD.index("/*\n")], "", set()),
    ],
)
def test_a_change_belongs_to_the_function_that_holds_it(repository, tmp_path, old, new, changed, context):
    commit(repository, {"a.c": OLD.replace(old, new)})
    assert owners(read(tmp_path, git(repository, "diff", context, "HEAD^"))["a.c"]) == changed


@pytest.mark.parametrize(
    "encode",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: codecs.BOM_UTF8 + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: b"From: J\xf6rg\n\n" + data,
    ],
)
def test_an_encoding_changes_nothing(repository, tmp_path, encode):
    commit(repository, {"a.c": OLD.replace("a += 4", "a += 5")})
    patch = git(repository, "diff", "HEAD^")
    assert read(tmp_path, encode(patch)) == read(tmp_path, patch) != {"a.c": []}


@pytest.mark.parametrize("end", [b"\r", b"  \n", b"\t\r\n"])
def test_padded_lines_and_other_line_ends_name_the_same_functions(repository, tmp_path, end):
    commit(repository, {"a.c": OLD.replace("a += 4", "a += 5"), "new.c": OLD})
    for words in (["diff", "HEAD^"], ["format-patch", "-1", "--stdout"]):
        (tmp_path / "patch").write_bytes(git(repository, *words).replace(b"\n", end))
        found = {path: owners(edits) for path, edits in diffs.read([tmp_path / "patch"]).edits.items()}
        assert found == {"a.c": {"first"}, "new.c": {OUTSIDE, "first", "second"}}


def test_a_series_of_mails_is_taken_as_its_last_patch_leaves_the_tree(repository, tmp_path):
    changed, helper = OLD.replace("a += 4", "a += 5"), "void %s(void)\n{\n\twork();\n}\n"
    quoting = "one\n\n--- a/x.c\n+++ b/x.c\n@@ -1,9 +1,9 @@\n-x"
    commit(repository, {"a.c": changed, "gone.c": helper % "gone", "blob": "\0\1"}, quoting)
    commit(repository, {"a.c": None, "b ö.c": changed})
    commit(repository, {"b ö.c": f"\n\n{changed}", "gone.c": None, "new.c": "int added(int b)\n{\n\treturn b;\n}\n"})
    edits = read(tmp_path, git(repository, "format-patch", "--stdout", "--binary", "HEAD~3"))
    assert {name: owners(each) for name, each in edits.items()} == {
        "a.c": set(),
        "b ö.c": {"first"},
        "blob": {OUTSIDE},
        "gone.c": set(),
        "new.c": {"added"},
    }
    assert [(each.line, each.text) for each in edits["b ö.c"] if each.text] == [(14, "\ta += 5;")]


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"", "is empty"),
        (b" \n", "is empty"),
        (b"drivers/net/virtio_net.c\n", "is not a patch"),
        (bytes(range(256)), "is not a patch"),
        (b"--- a/a.c\n+++ b/a.c\n", "cut short"),
        (b"diff --cc a.c\n--- a/a.c\n+++ b/a.c\n@@@ -1,1 -1,1 +1,1 @@@\n--a\n++b\n", "combined diff"),
        (b"--- a/a.c\n+++ b/a.c\n@@ -1,5 +1,5 @@\n-a\n+b\n", "damaged"),
    ],
)
def test_what_is_no_patch_is_refused_before_any_work(command, tmp_path, data, said):
    (tmp_path / "patch").write_bytes(data)
    assert said in command("run --diff", tmp_path / "patch").exits(2).stderr


def unified(old, new, context=3):
    return "".join(f"{line}\n" for line in difflib.unified_diff(old, new, "a.c.orig", "a.c", n=context, lineterm=""))


@given(
    st.lists(
        st.lists(st.sampled_from(["keep", "keep", "change", "drop", "comment"]), max_size=9), min_size=1, max_size=5
    ),
    st.integers(0, 6),
)
def test_each_changed_function_is_named_or_said_to_be_unknown(tmp_path_factory, functions, context):
    old, new, changed = [], [], set()
    for number, actions in enumerate(functions):
        for side in (old, new):
            side += [f"/* f{number}() */", f"static void f{number}(void)", "{"]
        for place, action in enumerate(actions):
            old.append(line := f"\tstep({number}, {place});")
            new += {"keep": [line], "change": [f"\tif (x){line}"], "drop": [], "comment": [f"{line} // x"]}[action]
            changed |= {f"f{number}"} if action in ("change", "drop") else set()
        for side in (old, new):
            side += [f"}} /* f{number} */", ""]
    if old == new:
        return
    edits = read(tmp_path_factory.getbasetemp(), unified(old, new, context).encode())["a.c"]
    assert all(new[edit.line - 1] == edit.text for edit in edits if edit.text)
    holding = [(edit.owner, f"f{sum(line.startswith('static') for line in new[: edit.line]) - 1}") for edit in edits]
    assert {real for _, real in holding} == changed
    assert all(told in (None, real) for told, real in holding)


@given(
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 30), st.sampled_from([b"", b"\n", b"@@", b'"\\', b"/*"])))
)
def test_a_damaged_patch_is_read_or_refused(tmp_path_factory, cuts):
    data = b"diff --git a/a.c b/a.c\n" + unified(OLD.split("\n"), OLD.replace("a", "c").split("\n")).encode()
    for at, length, instead in cuts:
        data = data[:at] + instead + data[at + length :]
    try:
        assert read(tmp_path_factory.getbasetemp(), data) is not None
    except UsageError as error:
        assert "patch" in str(error)


@pytest.mark.parametrize(
    ("event", "wanted", "status", "with_diff", "code"),
    [
        ("pull_request", "true", 3, [True], 3),
        ("pull_request", "true", 4, [True, False], 0),
        ("pull_request", "false", 3, [False], 0),
        ("push", "true", 3, [False], 0),
    ],
)
def test_the_action_gives_a_shallow_checkouts_patch_to_diff(
    repository, tmp_path, event, wanted, status, with_diff, code
):
    commit(repository, {"a.c": OLD.replace("a += 4", "a += 5")})
    git(tmp_path, "clone", "--depth=1", f"file://{repository}", "checkout")
    (program := tmp_path / ".venv/bin/dmagate").parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\necho "$*" >>{tmp_path}/calls\ncase "$*" in *--diff*) exit {status};; esac\n')
    program.chmod(0o755)
    (tmp_path / "checkout/out").mkdir()
    (tmp_path / "checkout/out/results.json").touch()
    script = textwrap.dedent((Path(__file__).parents[3] / "action.yml").read_text().rpartition("run: |\n")[2])
    values = {"GITHUB_EVENT_NAME": event, "GITHUB_SHA": git(repository, "rev-parse", "HEAD").decode().strip()}
    values |= {"GITHUB_ACTION_PATH": str(tmp_path), "RUNNER_TEMP": str(tmp_path), "DIFF": wanted, "OUT": "out"}
    done = subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=tmp_path / "checkout", env=os.environ | values)
    assert done.returncode == code
    *calls, last = (tmp_path / "calls").read_text().splitlines()
    assert ["--diff" in line for line in calls] == with_diff and last == "report out --format github"
    if with_diff[0]:
        assert owners(diffs.read([tmp_path / "dmagate.patch"]).edits["a.c"]) == {"first"}
