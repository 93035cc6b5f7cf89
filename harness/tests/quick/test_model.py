"""The model, on the recorded counts and on made-up ones; a user's constants; and `dmagate figures`."""

import json
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmagate.bench import experiments, hardware, model, paper, plan, rows
from dmagate.cell import dispatch
from dmagate.cli import benching, common
from dmagate.errors import UsageError
from dmagate.host import paths
from dmagate.reports import agreement, plates
from dmagate.reports.prices import Prices

FOLDER, RELEASED = paths.ROOT / "results", paths.ROOT / "harness/tests/released"
RECORDED, PAPER = rows.load(FOLDER), hardware.of_the_paper()
MODELLED = experiments.modelled(RECORDED.rows, RECORDED.curves, PAPER)


def figure(workload, metric, found=MODELLED):
    return {row.protection: row for row in found if (row.workload, row.metric) == (workload, metric)}


def stream(curves=None, **more):
    values = {"instructions_per_byte": 1, "copied_per_byte": 0, "invalidations_per_packet": 0, "bytes_per_packet": 4096}
    return model.Counts(values | more, curves or {})


def test_the_recorded_figures_are_the_models():
    assert {row.key: row for row in RECORDED.rows if row.kind == "modelled"} == {
        row.key: row for row in paper.published(MODELLED, beside=True)
    }
    assert RECORDED.machine == PAPER.model_dump()


@pytest.mark.parametrize("series", paper.SERIES, ids=lambda series: f"{series.figure}-{series.metric}")
def test_a_point_is_listed_as_missed_just_if_it_is(series):
    points = list(paper.points(series, MODELLED))
    assert {point.label for point in points} == series.values.keys() - {"off"}
    assert {point.label for point in points if abs(point.error) > paper.TOLERANCE} == set(series.missed)
    assert all(set(pair) & set(series.missed) for pair in paper.out_of_order(series, MODELLED))
    assert series.first.keys() == {point.label for point in points if point.is_held_back}


def test_figures_2_and_7_and_table_3_set_no_constant():
    assert [series.sets for series in paper.SERIES if series.figure in ("2", "7", "table-3")] == [()] * 5


def test_no_figure_is_given_that_the_paper_refutes():
    assert figure("offload.memcached.all-cores", "relative_throughput", RECORDED.rows).keys() == {
        "off",
        "deferred",
        "strict",
        "damn",
    }
    assert figure("corun", "search_time") and not figure("corun", "search_time", RECORDED.rows)
    assert "strict" not in figure("offload.tx", "throughput", RECORDED.rows)
    missed = [line for line in agreement.lines(MODELLED) if "missed" in line[-1]]
    assert missed and not any(line[agreement.HEADINGS.index("modelled")] for line in missed)
    price = Prices(RECORDED).of("strict", "shadow")
    assert "to receive (modelled)" in price and "to send" not in price and "times its throughput" not in price


def test_on_receive_shadow_is_below_strict_and_damn_is_near_off():
    speed = {name: row.value for name, row in figure("offload.rx", "relative_throughput").items()}
    assert speed["shadow"] < speed["strict"] < speed["deferred"] and speed["damn"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("misses", "gigabits"), [(1.76, 79.6), (4.36, 35.5)])
def test_the_points_of_fast_and_safe(misses, gigabits):
    """4 KiB in 65 + 197 M nanoseconds, where M counts the IOTLB's misses and those of the caches behind it."""
    counts = stream({"iotlb_misses": {64: 1.3}, "table_misses_2m": {64: misses - 1.4}, "table_misses_1g": {64: 0.1}})
    found = model.estimate(counts, counts, model.Setting(cores=5), PAPER)
    assert (round(found.gigabits, 1), found.bound) == (gigabits, "device")


def test_the_rate_falls_past_64_pages_unless_they_are_huge_or_reused_as_a_stack():
    rate = {row.workload.removeprefix("iotlb."): row.value for row in MODELLED if row.metric == "small_packet_rate"}
    full = PAPER.million_small_packets_per_second
    assert rate["rate.4k-pages.112"] == rate["rate.2m-pages.256"] == rate["reuse.stack.128"] == full
    assert rate["rate.4k-pages.128"] < 0.8 * full
    assert max(rate["rate.4k-pages.256"], rate["reuse.queue.128"]) < full / 2


def test_a_neighbour_shows_in_a_shared_iotlb_and_hardly_in_a_divided_one():
    shared, divided = (
        [row.value for row in MODELLED if row.metric == f"{way}_iotlb_misses"] for way in ("shared", "divided")
    )
    assert shared[0] == 0 and 0.1 < shared[1] < shared[2]
    assert max(divided) - min(divided) < shared[1] / 2  # what is left follows the order of the free buffers


def test_a_cores_time_follows_the_formula():
    prices = {"cycles_per_instruction": 1, "cycles_per_copied_byte": 0.5, "cycles_per_miss": 64}
    machine = PAPER.model_copy(update=prices | {"cycles_per_invalidation": 4096, "cache_mib": 3, "receive_ring_mib": 4})
    counts = stream({"cpu_reads": {2 << 20: 3, 4 << 20: 1}}, copied_per_byte=1, invalidations_per_packet=4)
    found = model.estimate(counts, stream(), model.Setting(), machine)
    assert (found.needs["core"], found.memory_traffic) == ((1 + 1 + 2 + 4) / 2, 2)


@pytest.mark.parametrize(
    ("counts", "cores", "bound"),
    [
        (stream(), 1, "core"),
        (stream(), 28, "link"),
        (stream(invalidations_per_packet=1), 28, "queue"),
        (stream({"write_backs": {1: 10}}), 28, "memory"),
        (stream({"iotlb_misses": {1: 3}}), 28, "device"),
    ],
)
def test_each_part_can_bind(counts, cores, bound):
    assert model.estimate(counts, counts, model.Setting(cores), PAPER).bound == bound


def test_larger_receive_buffers_take_fewer_mappings():
    counts = stream(bytes_per_packet=62636, loans_per_packet=17, received_share=1)
    kept = [model.mappings_kept(counts, PAPER.model_copy(update={"receive_buffer_kib": kib})) for kib in (4, 64)]
    assert kept == pytest.approx([1, 2 / 17])


def constants(tmp_path, text):
    (file := tmp_path / "mine.toml").write_bytes(text.encode())
    return hardware.load(file)


def test_a_file_changes_only_what_it_names(tmp_path):
    found = constants(tmp_path, "\ufeff# mine\r\nGigahertz = 3\r\ncores = 8.0\r\n")
    assert found == PAPER.model_copy(update={"gigahertz": 3, "cores": 8})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("gigahetz = 3", "gigahetz: there is no such key. Did you mean gigahertz?"),
        ("[machine]\ncores = 4", "machine: there is no such key"),
        ("cores = 0", "cores: Input should be greater"),
        ("cores = 2.5", "valid integer"),
        ("cores = true", "valid integer"),
        ('gigahertz = "2,4"', "and not '2,4'"),
        ("gigahertz = nan", "gigahertz"),
        ("gigahertz = 2400", "less than or equal to 20"),
        ("cores = 1", "more than the 1 cores"),
        ("link_gigabits_per_second = 25", "duplex_gigabits_per_second has to be"),
        ("cores = 4\nCores = 5", "has cores twice"),
        ("", "sets no constant"),
        ("cores 4", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(UsageError) as refusal:
        constants(tmp_path, text)
    assert cause in str(refusal.value)


OFFLOADED = [row for row in RECORDED.rows if row.workload.startswith(("offload", "corun")) and row.protection == "off"]


@given(st.dictionaries(st.sampled_from(list(hardware.Hardware.model_fields)), st.sampled_from([0, 0.001, 1, 5, 1e6])))
def test_any_constants_that_are_accepted_give_rates(changed):
    machine = PAPER
    for name, value in changed.items():
        try:
            machine = hardware.Hardware.model_validate(machine.model_dump() | {name: value})
        except ValueError:
            continue
    curves = [curve for curve in RECORDED.curves if curve.protection == "off"]
    rates = [row.value for row in experiments.modelled(OFFLOADED, curves, machine) if row.metric == "throughput"]
    assert rates and all(0 < rate <= machine.duplex_gigabits_per_second * 1.001 for rate in rates)


@pytest.mark.parametrize("verb", ["bench offload", f"figures {FOLDER}"], ids=["bench", "figures"])
def test_a_wrong_key_exits_2_before_any_work(command, tmp_path, verb):
    (tmp_path / "mine.toml").write_text("core = 4")
    assert "Did you mean cores?" in command(verb, "--machine", "mine.toml").exits(2).stderr
    assert not (tmp_path / "dmagate-out").exists()


def test_every_figure_is_drawn_under_its_number_and_says_its_kind(command):
    ran = command("figures", FOLDER).exits(0)
    assert {file.stem for file in (ran.out / "paper").iterdir()} == plates.NEEDS.keys()
    for file in (ran.out / "paper").iterdir():
        text = "".join(ElementTree.parse(file).getroot().itertext())
        assert any(f"({kind})" in text for kind in ("counted", "timed", "modelled")), file
    assert plates.THEIRS in (ran.out / "paper/table-3.svg").read_text()
    assert "held back" in ran.stdout


def test_another_machine_gets_its_own_figures_and_no_errors_against_the_paper(command, monkeypatch, tmp_path):
    monkeypatch.setattr(plates, "PLATES", [plate for plate in plates.PLATES if plate.name == "figure-4a"])
    (tmp_path / "mine.toml").write_text("gigahertz = 1")
    said = command("figures --machine mine.toml", FOLDER).exits(0).stdout
    assert f"{figure('offload.rx', 'throughput')['off'].value / 2:.3g} core" in said and "held back" not in said


def test_a_bench_without_the_counts_says_what_to_run(command, tmp_path):
    (tmp_path / "empty.json").write_text(json.dumps({"format": 1, "rows": []}))
    assert "dmagate bench offload corun" in command("figures empty.json").exits(4).stdout


def test_a_released_baseline_is_not_asked_for_the_newer_workloads(command, monkeypatch):
    asked, earlier = [], rows.load(RELEASED)
    kernel = type("Kernel", (), {"kernel": None, "spec": lambda *_: None})
    monkeypatch.setattr(common, "prepare", lambda *_, **__: kernel())
    monkeypatch.setattr(common, "identify", lambda _: earlier.kernel)
    monkeypatch.setattr(benching.plan, "protections_of", lambda *_: list(earlier.claims)[:7])
    monkeypatch.setattr(benching.cmdline, "check", lambda *_: None)
    monkeypatch.setattr(benching.additions, "require_loaded", lambda *_: None)
    monkeypatch.setattr(benching.files, "refresh_page", lambda _: None)
    monkeypatch.setattr(benching, "tasks", lambda _, names, *__: asked.extend(names) or [])
    monkeypatch.setattr(dispatch, "boots", lambda *given: given[-1](benching.Measured(earlier.rows)))
    command("bench --baseline", RELEASED).exits(0)
    assert set(plan.WORKLOADS) - set(asked) == set(plan.NEWER)
    assert "corun was asked for" in command("bench corun --baseline", RELEASED).exits(3).stdout
