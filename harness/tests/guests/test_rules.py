"""The checks of rules, on kernels with a planted regression. `make mutants` runs all of those."""

import shlex

from helpers import as_options

from dmagate import Reach
from mutants import regressions


def run(command, parts, name, *words):
    [regression] = [each for each in regressions.load() if each.name == name]
    return command("run", *as_options(*parts), *regression.options, "--append", f"mutant={name}", *words)


def test_a_failure_names_its_weakness_and_smallest_case_and_repeats(command, planted):
    ran = run(command, planted.parts, "tiny-source-is-writable", "-k", "sweep.rights").exits(1)
    first_lines = ran.stdout.splitlines()[:5]
    assert first_lines[0].endswith("fails (weakness: rights)") and "iommu_dma_map_page" in first_lines[4]
    of_cell = ran.stdout.partition("sweep.rights.deferred.virtio-net.intel fails (weakness: rights)")[2]
    assert "dma_map_single(1 byte at offset 0, DMA_TO_DEVICE)" in of_cell.partition("\n\n")[0]
    again = command(*shlex.split(ran.cell["evidence"]["command"])[1:]).exits(1)
    again.out /= "repeat"
    assert again.cell["evidence"]["detail"].partition(";")[0] == ran.cell["evidence"]["detail"].partition(";")[0]


def test_a_window_that_never_closes_on_one_cpu(command, planted):
    variants = run(command, planted.parts, "flush-timer-on-cpu0-only", "-k", "reach.flush").exits(1).cell["variants"]
    assert (variants["cpu0"]["verdict"], variants["cpu1"]["verdict"]) == ("blocked", "exposed")


def test_a_search_that_finds_nothing_at_all_is_inconclusive(command, reference, inject):
    inject(Reach, "holding", lambda *_, **__: [])
    assert "its own loan" in command("run -p strict -d nvme -k sweep.stale").exits(3).cell["reason"]
