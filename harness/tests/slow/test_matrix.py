"""The whole default run, with its false values, and the longest cases of what `make test` tries once."""

import pytest
from guests import test_iommus, test_matrix, test_monitor
from helpers import Dmagate, as_options, debian_kernel

WITNESS = "hit under strict, booted with lockdown=integrity init_on_alloc=0"


@pytest.fixture(scope="module")
def matrix(reference, tmp_path_factory):
    return Dmagate(tmp_path_factory.mktemp("matrix"))("run")


def test_every_cell_is_run(matrix):
    assert len(matrix.cells) == test_matrix.default_cells()


test_the_claims = test_matrix.test_each_protection_stops_what_it_claims_and_no_more
test_the_output = test_matrix.test_a_run_that_passes_prints_one_screen
test_the_verdicts = test_matrix.test_the_matrix_has_the_recorded_verdicts
test_the_variants = test_matrix.test_no_variant_is_lost
test_the_baselines = test_matrix.test_an_unchanged_kernel_passes_against_released_results
test_the_witnesses = test_matrix.test_every_blocked_variant_is_witnessed
test_the_evidence = test_matrix.test_each_cells_evidence_agrees_with_its_verdict_and_its_row
test_the_traces = test_matrix.test_a_hit_names_its_target_and_the_calls_that_lent_it


@pytest.mark.parametrize("name", ["intel-keeps-context", "intel-keeps-pasid-entry"])
def test_a_root_table_that_stays_cached_fails_the_gate(command, planted, name):
    test_iommus.test_a_missing_wait_or_flush_fails_the_gate(command, planted, name, "reach.idle", "-table:root")


@pytest.mark.parametrize(
    ("mutant", "device", "told"),
    [
        ("e1000e-resize-leaks", "e1000e", "< e1000_set_ringparam"),
        ("identity-stays", "nvme", "back from the domain `identity`"),
    ],
)
def test_a_life_cycle_finds_a_regression_on_a_rare_path(command, planted, mutant, device, told):
    test_monitor.finds_on_a_rare_path(command, planted, mutant, f"{device} -k reach.idle", told)


def test_ats_behind_the_other_iommus(command, reference):
    test_iommus.only_a_trusted_device_gets_ats(command, "intel-fs,amd")


def test_a_false_claim_does_not_pass_on_a_kernel_that_is_locked_down(command, reference, tmp_path):
    """Debian zeroes new pages, so only the variant with the module shows that `strict` leaves stale data."""
    (tmp_path / "mine.toml").write_text('[protection.mine]\nextends = "strict"\nadds = ["stale"]')
    words = "run --define mine.toml -p mine -d nvme -k stale.read --append lockdown=integrity"
    ran = command(words, *as_options(*debian_kernel("6.12"))).exits(1)
    assert ran.cell["variants"]["kmalloc"]["verdict"] == "exposed"
    assert ran.cell["variants"]["page-cache"]["witness"].startswith(WITNESS)
    assert "Variants: 2 of 3 judged, 1 n/a, 0 not run" in ran.stdout.splitlines()[-1]
