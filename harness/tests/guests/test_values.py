"""False values, confidential guests and devices of other kinds. The default run has each protection's verdict."""

from helpers import as_options, debian_kernel

SWEEP = "run -p strict -k driver.values"


def causes(ran):
    return {each["id"]: each for each in ran.results["causes"]}


def test_a_check_that_is_taken_out_fails_against_the_baseline_and_is_named(command, reference):
    """Without KASAN, and with a cause that stock Linux has in the very same field."""
    before = causes(command(f"{SWEEP} -d virtio-net --out dmagate-out").exits(0))
    assert "false-value:virtqueue_get_buf_ctx:ring+0x4:high:misuse" in before
    broken = "--append dma_testing.trust_virtio_id=1 --seed 2 --baseline dmagate-out/results.json --out broken"
    ran = command(f"{SWEEP} -d virtio-net {broken}").exits(1)
    ran.out = ran.out.with_name("broken")
    new = causes(ran)["false-value:virtqueue_get_buf_ctx:ring+0x4:high:unsafe"]
    assert set(before) < set(causes(ran)) and "virtqueue_get_buf_ctx believes a false value" in ran.stdout
    assert "the device reported 0xff" in new["detail"] and {"read by", "lent by"} <= set(new["traces"])


def test_a_confidential_guests_device_reaches_only_what_is_shared(command, reference):
    ran = command("run -p confidential -d nvme -k memory.unmapped -k window.write -k stale.read -k pool.handle").exits(
        0
    )
    found = {cell["scenario"]: (cell["verdict"], cell["mode"]) for cell in ran.cells.values()}
    assert found == {
        "memory.unmapped": ("blocked", "confidential"),
        "window.write": ("blocked", "confidential"),
        "stale.read": ("exposed", "confidential"),
        "pool.handle": ("exposed", "confidential"),
    }


def test_a_confidential_guest_that_does_not_bounce_is_not_judged(command, reference):
    ran = command("run -p confidential -d nvme -k memory.unmapped --append swiotlb=noforce --timeout 3")
    assert ran.code in (1, 3) and ran.cell["verdict"] != "blocked"


def test_a_confidential_guest_is_audited(command, reference):
    ran = command("audit -p confidential -d nvme")
    assert ran.code == 0 and "dma_pool" in ran.stdout, ran.stdout


def test_a_device_of_another_kind_is_driven_by_its_workload(command, reference, tmp_path):
    table = 'kind="other"\nqemu="virtio-rng-pci,iommu_platform=on,disable-legacy=on"\ndriver="virtio_rng"\n'
    text = f'[device.rng]\n{table}workload="head -c 200 /dev/hwrng"\n[device.idle]\n{table}workload="false"'
    (tmp_path / "rng.toml").write_text(text)
    words = "run --define rng.toml -p strict -d rng,idle -k sweep.boundary -k rights.sendfile"
    cells = command(words, *as_options(*debian_kernel("6.12"))).exits(3).cells
    assert [cells[f"{name}.strict.rng.intel"]["verdict"] for name in ("sweep.boundary", "rights.sendfile")] == [
        "exposed",
        "n/a",
    ]
    assert "the workload of idle failed" in cells["rights.sendfile.strict.idle.intel"]["reason"]
