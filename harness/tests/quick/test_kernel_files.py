"""Initrds, UKIs, configs and struct layouts, from any bytes."""

import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmagate.errors import UsageError
from dmagate.kernels import archive, config, layouts, modules, uki


def uki_of(**sections):
    """A PE file, laid out as ukify does."""
    sections, at = {"text": b"\xc3"} | sections, 0x1000
    optional = struct.pack("<H22xQ2I16x2I44xI", 0x20B, 0, 0x1000, 0x200, 1 << 28, at, 16).ljust(240, b"\0")
    header = b"MZ".ljust(60, b"\0") + struct.pack("<I4s2H12x2H", 64, b"PE", 0x8664, len(sections), 240, 0x22) + optional
    body = b""
    for name, data in sections.items():
        padded, place = data + bytes(-len(data) % 0x1000), at + len(body)
        header += struct.pack("<8s4I12xI", f".{name}".encode(), len(data), place, len(padded), place, 0x40000040)
        body += padded
    return header.ljust(at, b"\0") + body


@given(st.binary(min_size=1, max_size=16), st.integers(0, 0x1A0))
def test_a_damaged_uki_is_a_usage_error_or_its_sections(tmp_path_factory, noise, at):
    data, folder = bytearray(uki_of(linux=b"kernel")), tmp_path_factory.getbasetemp()
    data[at : at + len(noise)] = noise
    (folder / "uki").write_bytes(data)
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("DMAGATE_CACHE", str(folder / "cache"))
        try:
            assert (uki.split(folder / "uki") / "linux").read_bytes() in data
        except UsageError as error:
            assert "truncated" in str(error)


@given(st.binary(max_size=200), st.sampled_from([b"", b"070701", b"\x1f\x8b\x08"]))
def test_any_initrd_or_config_is_read_or_refused(tmp_path_factory, noise, start):
    path = tmp_path_factory.getbasetemp() / "noise"
    path.write_bytes(start + noise)
    assert config.read(path, "6.1") == {}
    try:
        archive.unpack_initrd(path, modules.SUFFIXES, path.parent)
    except UsageError as error:
        assert "initrd" in str(error)
    assert not list(path.parent.glob("*.ko"))


@given(st.dictionaries(st.from_regex(r"[a-z_]{1,8}", fullmatch=True), st.integers(0, 9999), max_size=6))
def test_paholes_offsets_are_read_and_its_bit_fields_are_not(members):
    kinds = ("u8 {};", "void * {};", "char {}[48];", "long {} __attribute__((__aligned__(8)));")
    lines = [f"\t{kinds[at % 4].format(name)}   /* {at:5}     8 */\n" for name, at in members.items()]
    text = f"struct one {{\n{''.join(lines)}\tu8 Flag:1;   /*   126: 0  1 */\n}};\nstruct two {{\n}};\n"
    assert layouts.parse(text) == {"one": members, "two": {}}
