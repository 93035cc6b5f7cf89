"""The regressions fit the reference kernel's source."""

import subprocess

from mutants import building, planting, regressions


def test_the_patch_applies_to_the_reference_kernel(tmp_path):
    known = regressions.load()
    originals = building.originals(planting.files_of(known))
    for file, text in originals.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(text)
    subprocess.run(["patch", "-p1", "-F0"], input=planting.patch(originals, known), text=True, cwd=tmp_path, check=True)
    for number, each in enumerate(known):
        assert f"(dmagate_mutant == {number})" in (tmp_path / each.file).read_text()
