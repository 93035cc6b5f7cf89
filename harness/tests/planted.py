"""Builds upstream's e1000e with double reads planted in it, as a module for Debian's 6.12."""

import shutil

from helpers import debian_kernel

from dmagate.builds import canary
from dmagate.builds.tree import build_tree, environment
from dmagate.host import cache, commands
from dmagate.kernels.parts import gather
from dmagate.sources import origin
from dmagate.sources.changes import CHANGES

FOLDER = "drivers/net/ethernet/intel/e1000e"
# By the cause that each is: which occurrence of a text in netdev.c, and what takes its place
PLANTS = {
    # The status word that is polled decides again.
    "double-read:coherent:e1000_clean_rx_irq": (
        0,
        "if (unlikely(!(staterr & E1000_RXD_STAT_EOP)))",
        "if (unlikely(!(le32_to_cpu(READ_ONCE(rx_desc->wb.upper.status_error)) & E1000_RXD_STAT_EOP)))",
    ),
    # This function already reads another length twice.
    "double-read:coherent:e1000_clean_rx_irq_ps": (
        1,
        "skb_put(skb, length);",
        "skb_put(skb, le16_to_cpu(READ_ONCE(rx_desc->wb.middle.length0)));",
    ),
    # After the unmap, where the network stack has a hundred double reads of its own
    "reread:e1000_clean_rx_irq": (
        0,
        "skb_put(skb, length);",
        "skb_put(skb, length); if (READ_ONCE(skb->data[12]) < 0xff) skb->priority = READ_ONCE(skb->data[12]) / 255;",
    ),
}


def _planted(text):
    for number, old, new in PLANTS.values():
        pieces = text.split(old)
        text = old.join(pieces[: number + 1]) + new + old.join(pieces[number + 1 :])
    return text


def e1000e():
    """The module's file."""
    source, packages = origin.find("linux"), debian_kernel("6.12", headers=True)

    def make(folder):
        with build_tree(source, CHANGES["linux"]) as building:
            shutil.copytree(building.tree / FOLDER, work := folder / "e1000e")
            shutil.copytree(building.tree.with_name("originals") / FOLDER, work, dirs_exist_ok=True)
        (work / "netdev.c").write_text(_planted((work / "netdev.c").read_text()))
        [headers] = [each for each in gather(packages).headers if (each / canary.SETTINGS).exists()]
        command = [*canary._make(headers, headers), "CC=gcc", f"M={work}", "modules"]
        commands.logged("building e1000e", command, cwd=work, log=folder / "build.log", env=environment(work))
        shutil.move(work / "e1000e.ko", folder)
        shutil.rmtree(work)

    return cache.entry("test-programs", cache.key(FOLDER, source.key, repr(PLANTS), *packages), make) / "e1000e.ko"
