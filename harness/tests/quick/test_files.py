"""Results, baselines and waivers, as files."""

import json
import resource
from contextlib import suppress

import jsonschema
import pytest
from helpers import cell, results_of
from hypothesis import given
from hypothesis import strategies as st

from dmagate.errors import UsageError
from dmagate.gate import waivers
from dmagate.host import paths
from dmagate.results import store

WAIVER = '[[waiver]]\ncell = "a.b.*"\nreason = "known"\n'


def write(folder, *cells, **more):
    store.save(results_of(*cells, **more), folder)
    return folder / "results.json"


@pytest.mark.parametrize("name", ["results", "bench", "audit"])
def test_the_published_schema_is_current_and_fits_the_released_files(command, name):
    schema = json.loads((paths.ROOT / f"docs/{name}.schema.json").read_text())
    assert json.loads(command("schema" if name == "results" else f"schema {name}").stdout) == schema
    jsonschema.validate(json.loads((paths.ROOT / f"harness/tests/released/{name}.json").read_text()), schema)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "damaged"),
        ('{"format": 1, "cells": [', "damaged"),
        ("[" * 100_000, "damaged"),
        ('{"format": 2}', "format 2"),
        ('{"format": 1}', "complete"),
        ("[]", "not a results file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_baseline_is_refused_before_any_work(command, tmp_path, text, cause):
    (tmp_path / "old.json").write_text(text)
    assert cause in command("run --baseline old.json").exits(2).stderr
    assert not (tmp_path / "dmagate-out").exists()


@pytest.mark.parametrize(
    "text",
    [WAIVER, "\ufeff" + WAIVER.replace("\n", "\r\n"), WAIVER + 'until = "2999-01-01"', WAIVER.replace('"a.b', '" A.b')],
)
def test_waivers_as_people_write_them(command, tmp_path, text):
    (tmp_path / "w.toml").write_text(text)
    ran = command("report --waivers w.toml", write(tmp_path, cell("exposed"))).exits(0)
    assert "is waived" in ran.stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (WAIVER + "untill = 2020-01-01", "untill"),
        (WAIVER + 'until = "01/02/2027"', "until"),
        (WAIVER.replace("known", " "), "reason"),
        (WAIVER.replace('"a.b.*"', "a.b.*"), "line 2"),
        (WAIVER + 'lacks = "canary"', "lacks.1: .*'canary-module', 'second-cpu'"),
        (WAIVER + "lacks = []", "lacks: .*at least 1"),
        (WAIVER + 'lacks = " "', "lacks.1"),
        (WAIVER + "lacks = false", "lacks.1"),
        ("#" * (2 << 20), "larger than 1 MiB"),
    ],
    ids=range(9),
)
def test_a_bad_waiver_is_refused(tmp_path, text, cause):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(UsageError, match=cause):
        waivers.load(tmp_path / "w.toml")


@pytest.mark.parametrize("text", ['["canary-module", "ipv6"]', '[" Canary Module", "IPv6 "]', '"CANARY_MODULE, ipv6"'])
def test_pieces_as_people_write_them(tmp_path, text):
    (tmp_path / "w.toml").write_text(f"{WAIVER}lacks = {text}")
    assert [each.recorded().lacks for each in waivers.load(tmp_path / "w.toml")] == [["canary-module", "ipv6"]]


@given(st.data())
def test_a_damaged_file_either_loads_or_is_a_usage_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "damaged"
    for load, good in (
        (store.load, results_of(cell("blocked")).model_dump_json()),
        (waivers.load, WAIVER + 'lacks = ["ipv6"]'),
    ):
        at = data.draw(st.integers(0, len(good)))
        path.write_bytes(good[:at].encode() + data.draw(st.binary(max_size=4)) + good[at + 1 :].encode())
        with suppress(UsageError):
            assert load(path) is not None


def test_compare_judges_by_the_baseline(command, tmp_path):
    old, new = (
        write(tmp_path / "old", cell("blocked", "deferred")),
        write(tmp_path / "new", cell("exposed", "deferred")),
    )
    assert command("compare", old, new).exits(1).stdout.startswith("a.b.deferred.e1000e.intel fails")
    assert "has improved" in command("compare", new, old).exits(0).stdout


def test_merge_refuses_what_does_not_belong_together(command, tmp_path):
    one = write(tmp_path / "1", cell("blocked"))
    other_kernel = write(tmp_path / "2", kernel={"release": "6.12", "sha256": "1"})
    other_plan = write(tmp_path / "3", plan={"cells": [], "applicable": 0})
    assert "different kernels" in command("merge", one, other_kernel).exits(2).stderr
    assert "different plans" in command("merge", one, other_plan).exits(2).stderr
    for field, value, cause in (("seed", 1, "seeds: 1 and 0"), ("qemu", "9", "QEMU"), ("accel", "kvm", "accelerators")):
        with pytest.raises(UsageError, match=cause):
            store.merge([(one, results_of()), (one, results_of(**{field: value}))])
    assert "each shard once" in command("merge", one, one).exits(2).stderr


def test_a_failed_write_keeps_the_earlier_results(dmagate, tmp_path):
    earlier = write(tmp_path / "dmagate-out", cell("exposed")).read_bytes()
    new = write(tmp_path / "new", cell("blocked"))
    ran = dmagate(
        "merge",
        new,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
        env={"PYTHONDONTWRITEBYTECODE": 1},
    ).exits(3)
    assert "cannot write" in ran.stderr
    assert [path.read_bytes() for path in ran.out.iterdir()] == [earlier]


def test_a_run_does_not_overwrite_its_own_baseline(command, tmp_path):
    write(tmp_path / "dmagate-out", cell("blocked"))
    assert "would overwrite the baseline" in command("run --baseline dmagate-out/results.json").exits(2).stderr


def test_waiver_files_add_up_and_a_stray_waiver_is_named(command, tmp_path):
    (tmp_path / "1.toml").write_text(WAIVER + WAIVER.replace("a.b.*", "pool.*.igb.*"))
    (tmp_path / "2.toml").write_text(WAIVER.replace("a.b.*", "pool.*.nvmee.*"))
    said = command("report --waivers 1.toml --waivers 2.toml", write(tmp_path, cell("exposed"))).exits(0).stdout
    assert "pool.*.nvmee.* matches no cell of the catalogue" in said
    assert "igb" not in said


def test_results_remember_what_they_were_judged_against(command, tmp_path):
    old = write(tmp_path / "old", cell("blocked", "deferred"))
    command("merge --baseline old", write(tmp_path / "new", cell("exposed", "deferred"))).exits(1)
    old.unlink()
    assert 'failures="1"' in (command("report dmagate-out").exits(1).out / "junit.xml").read_text()
    command("merge dmagate-out --out again").exits(1)
    command("report dmagate-out --afresh").exits(0)


def test_shards_that_were_judged_differently_need_new_terms(command, tmp_path):
    waived = {"day": "2026-01-01", "waivers": [{"cell": "*", "reason": "known"}]}
    shards = write(tmp_path / "1", cell("exposed"), terms=waived), write(tmp_path / "2", cell("exposed", name="c.d"))
    assert "differ in their waivers" in command("merge", *shards).exits(2).stderr
    command("merge --afresh", *shards).exits(1)
