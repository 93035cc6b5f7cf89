"""Functions go by other names in other builds of Linux."""

from dmagate.guest.symbols import Symbols


def test_a_function_is_found_under_any_suffix_and_its_pieces_are_not():
    labels = ("a_map.cold", "a_map.llvm.12", "a_map.part.0", "a_map.constprop.0.isra.0", "b_map", "__pfx_a_map")
    symbols = Symbols("".join(f"{number:016x} t {label}\n" for number, label in enumerate(labels, 1)))
    assert symbols.entries("gone", "a_map", "b_map") == [2, 4]
    assert symbols.entries("gone") == []
