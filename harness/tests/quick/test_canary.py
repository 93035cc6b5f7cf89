"""The kernel's functions that the canary module calls."""

import re

import pytest

from dmagate.errors import Missing, Piece
from dmagate.guest import module
from dmagate.guest.symbols import Symbols
from dmagate.host import paths


def kallsyms(*labels):
    return Symbols("".join(f"{0xFFFF_FFFF_8100_0000 + 16 * at:x} t {label}\n" for at, label in enumerate(labels)))


def test_the_agent_takes_them_in_the_order_in_which_they_are_sent():
    members = re.search(r"struct functions \{(.*?)\}", (paths.GUEST_KERNEL / "canary/canary.h").read_text(), re.S)[1]
    assert re.findall(r"(\w+)[,;]", members) == list(module.FUNCTIONS)


@pytest.mark.parametrize("label", ["dma_pool_create", "dma_pool_create_node", "dma_pool_create.llvm.8812"])
def test_a_function_is_found_by_any_name_and_no_piece_or_copy_is(label):
    others = ["dma_pool_create.cold", "dma_pool_create.constprop.0", "dma_pool_create\t[mine]", "__pfx_dma_pool_create"]
    assert module.address_of("dma_pool_create", kallsyms(*others, label)) == 0xFFFF_FFFF_8100_0040


def test_a_copy_of_an_inline_function_is_passed_over():
    symbols = kallsyms("dma_sync_sg_for_cpu", "__dma_sync_sg_for_cpu")
    assert module.address_of("dma_sync_sg_for_cpu", symbols) == 0xFFFF_FFFF_8100_0010


@pytest.mark.parametrize("labels", [[], ["kfree.isra.0"], ["kfree", "kfree"]])
def test_a_function_that_is_absent_or_in_doubt_is_named(labels):
    with pytest.raises(Missing, match="calls kfree, which is not in kallsyms just once") as raised:
        module.address_of("kfree", kallsyms(*labels))
    assert raised.value.piece is Piece.MODULE
