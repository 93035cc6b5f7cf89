"""What --with brings into the guest, and what it refuses."""

import sys

import libarchive
import pytest

from dmagate.architectures import ARM64, X86_64
from dmagate.builds import bundle, python
from dmagate.errors import UsageError


def packed(tmp_path, *paths):
    bundle.Bundle(paths, X86_64).pack(tmp_path / "archive")
    with libarchive.file_reader(str(tmp_path / "archive")) as entries:
        return {"/" + each.pathname.removeprefix("./") for each in entries}


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def test_a_script_in_a_folder_brings_its_interpreter_and_that_ones_libraries(tmp_path):
    mine = script(tmp_path / "my tests/run", "#!/usr/bin/env perl\n")
    found = packed(tmp_path, mine.parent)
    assert str(mine) in found
    assert any(each.endswith("bin/perl") for each in found) and any("libc.so" in each for each in found)


def test_python_brings_only_the_packages_that_a_script_needs_to_start(tmp_path):
    site = tmp_path / "site-packages"
    site.mkdir()
    for name, text in {"one/__init__.py": "import two", "two.py": "", "later.py": "", "other.py": ""}.items():
        script(site / name, text)
    mine = script(tmp_path / "mine.py", "try:\n    from one import it\nfinally:\n    def f(): import later")
    found = python.Python(tmp_path, sys.executable, tmp_path, (site,))
    assert set(found.installed([mine, script(tmp_path / "old.py", "print 1")])) == {
        site / "one/__init__.py",
        site / "two.py",
    }


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ("no-such-program", "is not a file, a folder or a program"),
        ("/", "the guest needs its own"),
        ("/proc/cpuinfo", "the guest needs its own"),
        ("orphan", "needs /no/such/shell, which the host lacks"),
        ("huge", "has room for 128 MiB"),
    ],
)
def test_what_cannot_be_brought_is_refused_with_the_cause(tmp_path, monkeypatch, given, why):
    monkeypatch.chdir(tmp_path)
    script(tmp_path / "orphan", "#!/no/such/shell\n")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(bundle.MOST + 1)
    with pytest.raises(UsageError, match=why):
        bundle.Bundle([bundle.locate(given)], X86_64)


def test_a_program_of_another_architecture_is_refused():
    with pytest.raises(UsageError, match="is not built for arm64"):
        bundle.Bundle([bundle.locate("perl")], ARM64)
