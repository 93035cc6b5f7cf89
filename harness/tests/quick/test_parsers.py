import socket
import struct
from io import BytesIO
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.utils import RawPcapReader

from dmagate import PAGE
from dmagate.devices.span import Span, cut
from dmagate.errors import UsageError
from dmagate.kernels import image
from dmagate.machine.channels import Switchboard
from dmagate.machine.console import MAX_LOG, Console
from dmagate.machine.debugger import Debugger
from dmagate.machine.wire import Wire
from dmagate.traffic import frames
from dmagate.traffic.flows import ALLOWED, FORBIDDEN, Flow, nonce_of, ports_of
from dmagate.traffic.link import NONCES


def channel(kind, *more):
    near, far = socket.socketpair()
    with near, far:
        return kind(Switchboard(1), near, *more)


def in_pieces(data, cuts):
    edges = [0, *sorted(cut % (len(data) + 1) for cut in cuts), len(data)]
    return [data[start:end] for start, end in pairwise(edges)]


CUTS = st.lists(st.integers(0, 10_000), max_size=8)


@given(st.lists(st.binary(min_size=1, max_size=80)), CUTS)
def test_frames_survive_any_split_of_the_stream(sent, cuts):
    wire, received = channel(Wire, []), []
    for piece in in_pieces(b"".join(struct.pack(">I", len(frame)) + frame for frame in sent), cuts):
        wire.feed(piece)
        received += iter(wire.next_frame, None)
    assert received == sent


@given(st.lists(st.text("0123456789abcdefOKT:;")), CUTS)
def test_gdb_packets_survive_any_split(sent, cuts):
    debugger, received = channel(Debugger), []
    for piece in in_pieces("".join(f"+${packet}#00" for packet in sent).encode(), cuts):
        debugger.feed(piece)
        received += iter(debugger._take_packet, None)
    assert received == sent


@given(st.lists(st.binary(min_size=1, max_size=9018), max_size=5))
def test_a_capture_file_holds_each_frame_whole(captured):
    with RawPcapReader(BytesIO(frames.pcap(captured))) as reader:
        read = [(data, facts.usec, facts.wirelen) for data, facts in reader]
    assert (reader.linktype, read) == (1, [(data, at, len(data)) for at, data in enumerate(captured)])


def test_a_flooded_console_keeps_its_start_its_end_and_its_reports():
    console = channel(Console)
    for data in (b"first\n", *[b"x" * 60_000] * 20, b"\nOops: 1\n", *[b"y\n" * 30_000] * 20, b"last\n"):
        console.feed(data)
    assert len(console.text()) < MAX_LOG + 100
    assert (console.text()[:6], console.last_lines(1), console.reports) == ("first\n", ["last"], ["Oops: 1"])


@given(st.lists(st.integers(1, 50), max_size=6), st.integers(0, 200), st.integers(0, 200))
def test_cut_finds_the_bytes_of_scattered_data(lengths, offset, length):
    spans = [Span(1000 * place, size, 7 + 1000 * place) for place, size in enumerate(lengths)]

    def addresses(pieces):
        return [(piece.address + at, piece.physical + at) for piece in pieces for at in range(piece.length)]

    assert addresses(cut(spans, offset, length)) == addresses(spans)[offset : offset + length]


@given(st.integers(0, 3 * PAGE), st.integers(1, 3 * PAGE))
def test_pages_of_a_span(address, length):
    touched = sorted({at // PAGE for at in range(address, address + length)})
    assert [piece.address // PAGE for piece in Span(address, length).by_page()] == touched
    assert Span(address, length).whole_pages() == Span(touched[0] * PAGE, len(touched) * PAGE)


@given(st.integers(0, NONCES - 1), st.sampled_from([4, 6]), st.sampled_from(["udp", "tcp"]), st.binary(max_size=30))
def test_a_rewrite_changes_the_ports_and_not_the_checksum(nonce, family, protocol, payload):
    path = frames.FramePath("52:54:00:00:00:01", frames.host(family, 1, 2), frames.host(family, 1, 1))
    allowed, forbidden = (
        path.udp(nonce, ports, payload) if protocol == "udp" else path.tcp(nonce, ports, "S", 1, 0, payload)
        for ports in (ports_of(nonce, ALLOWED), ports_of(nonce, FORBIDDEN))
    )
    at = Flow(protocol, family).ports_offset
    assert allowed[:at] + forbidden[at : at + 4] + allowed[at + 4 :] == forbidden
    seen = frames.parse(forbidden)
    assert (seen.kind, seen.port, nonce_of(seen.source_port)) == (protocol, FORBIDDEN, nonce)


@given(st.binary(max_size=200))
def test_any_frame_from_the_guest_parses(frame):
    for ethertype in (b"", b"\x08\x00\x45", b"\x86\xdd\x60"):
        assert frames.parse(bytes(12) + ethertype + frame).kind in ("udp", "tcp", "pong", "other")


@given(st.binary(max_size=0x80), st.integers(0x1F0, 0x240))
def test_a_damaged_boot_header_is_a_usage_error_or_a_release(tmp_path_factory, noise, at):
    header = bytearray(0x2000)
    header[0x202:0x206], header[0x20E:0x210], header[0x236], header[0x300:0x305] = b"HdrS", b"\0\1", 1, b"6.1 x"
    path = tmp_path_factory.getbasetemp() / "image"
    path.write_bytes(header)
    assert image.release_of(path) == "6.1"
    header[at : at + len(noise)] = noise
    path.write_bytes(header)
    try:
        assert image.release_of(path).isprintable()
    except UsageError as error:
        assert str(path) in str(error)


def test_a_32_bit_kernel_is_named(tmp_path):
    (tmp_path / "k").write_bytes(bytes(0x202) + b"HdrS" + bytes(4096))
    with pytest.raises(UsageError, match="32-bit"):
        image.release_of(tmp_path / "k")
