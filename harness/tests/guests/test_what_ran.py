"""Coverage and --diff on a real guest, and the evidence that a variant has entered its path."""

from dmagate.guest import monitor
from dmagate.rules.module_lender import ModuleLender

HUNK = "@@ -{0},3 +{0},3 @@ static bool {1}(struct e1000_ring *rx_ring)\n \tone();\n-\told();\n+\tnew();\n \ttwo();\n"
FILE = "drivers/net/ethernet/intel/e1000e/netdev.c"


def test_a_changed_function_that_never_ran_is_named(reference, command, tmp_path):
    hunks = HUNK.format(10, "e1000_clean_rx_irq_ps") + HUNK.format(90, "e1000_clean_jumbo_rx_irq")
    (tmp_path / "patch").write_text(f"--- a/{FILE}\n+++ b/{FILE}\n{hunks}")
    ran = command("run -j1 -p strict -d e1000e -k reach.jumbo --diff", tmp_path / "patch").exits(3)
    assert f"changes e1000_clean_jumbo_rx_irq in {FILE}, which never ran" in ran.stdout
    assert [each["fate"] for each in ran.results["diff"]] == ["ran", "never ran"]
    coverage = ran.results["coverage"]
    assert "dma_map_page_attrs" in coverage["dma"]["functions"]["ran"]
    assert "qi_submit_sync" in coverage["intel"]["functions"]["ran"]
    calls = coverage["e1000e"]["calls"]
    assert any(each.startswith("e1000_clean_rx_irq_ps+") and "dma_unmap" in each for each in calls["ran"])
    assert any(each.startswith("e1000_clean_jumbo_rx_irq+") for each in calls["not_run"])
    command("report dmagate-out").exits(3)


def test_a_jumbo_frame_grows_until_it_takes_several_buffers(reference, command):
    [variant] = command("run -j1 -p strict -d igb -k reach.jumbo").cell["variants"].values()
    assert (variant["verdict"], variant["reason"]) == ("blocked", "a datagram of 4000 bytes took 2 buffers")


def test_failed_maps_is_not_blocked_if_no_map_failed(reference, command, monkeypatch):
    monkeypatch.setattr(ModuleLender, "starved", lambda _, pages, calls: list(calls))
    monkeypatch.setattr(monitor, "DEPTH", 0)
    variant = command("run -j1 -p strict -d virtio-net -k reach.idle").exits(3).cell["variants"]["failed-maps"]
    assert (variant["verdict"], variant["reason"]) == ("inconclusive", "the I/O made no map that could fail")
