"""The standalone NIC under ASan and UBSan, with no guest: what it makes of good and bad rings and commands."""

import json
import struct
import subprocess
from base64 import b64decode, b64encode
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.utils import checksum
from vfio_client import BUFFERS, INDIRECT, MEMORY, NEEDS_RESET, NEXT, QUEUE, REGION_READ, RX, STATUS, TX, WRITE, Client

from dmagate.builds import nic as builds

FAR = 1 << 30


@pytest.fixture(scope="module")
def nic(tmp_path_factory):
    client = Client(builds.build(sanitized=True), tmp_path_factory.mktemp("nic"))
    yield client
    client.close()


def framed(frame):
    return len(frame).to_bytes(4, "big") + frame


@given(st.binary(min_size=20, max_size=3000), st.sets(st.integers(1, 31), max_size=5), st.booleans(), st.booleans())
def test_any_sound_chain_is_sent_with_its_checksum(nic, frame, cuts, indirect, event_index):
    nic.start(1 | 1 << 28 | event_index << 29)
    packet = struct.pack("<2B5H", 1, 0, 0, 0, 14, 2, 0) + frame
    nic.memory[BUFFERS : BUFFERS + len(packet)] = packet
    pieces = list(pairwise([0, *sorted(cuts), len(packet)]))
    chain = [(BUFFERS + a, b - a, NEXT * (b < len(packet)), place + 1) for place, (a, b) in enumerate(pieces)]
    nic.put(0x10000, chain)
    assert nic.offer(TX, [(0x10000, 16 * len(chain), INDIRECT, 0)] if indirect else chain, [0]) == 0xF
    assert nic.used(TX) == [(0, 0)]
    assert nic.frames == framed(frame[:16] + (checksum(frame[14:]) or 0xFFFF).to_bytes(2, "big") + frame[18:])


@given(st.binary(min_size=1, max_size=3000), st.integers(400, 4000))
def test_a_frame_fills_as_many_buffers_as_it_needs(nic, frame, size):
    nic.start()
    nic.wire.sendall(framed(frame))
    assert nic.offer(RX, [(BUFFERS + 4096 * n, size, WRITE, 0) for n in range(QUEUE)], range(QUEUE)) == 0xF
    written = b"".join(nic.memory[BUFFERS + 4096 * head :][:length] for head, length in nic.used(RX))
    assert written == struct.pack("<10xH", -(-(12 + len(frame)) // size)) + frame


MALFORMED = {
    "a chain loops": ([(BUFFERS, 20, NEXT, 0)], [0], None),
    "a chain leaves its table": ([(BUFFERS, 20, NEXT, QUEUE)], [0], None),
    "more buffers are available": ([(BUFFERS, 20, 0, 0)], [0], QUEUE + 1),
    "the wrong direction": ([(BUFFERS, 20, WRITE, 0)], [0], None),
    "a buffer is empty": ([(BUFFERS, 0, 0, 0)], [0], None),
    "a buffer is out of reach": ([(FAR, 20, 0, 0)], [0], None),
    "a ring is out of reach": ([(2**64 - 8, 16, INDIRECT, 0)], [0], None),
    "too short or too long": ([(BUFFERS, 2**32 - 1, NEXT, 1), (BUFFERS, 21, 0, 0)], [0], None),
    "a wrong length": ([(BUFFERS, 17, INDIRECT, 0)], [0], None),
    "not the only one": ([(0x1000, 16, INDIRECT, 0)], [0], None),
}


@pytest.mark.parametrize("problem", MALFORMED)
def test_a_malformed_ring_stops_the_device_and_says_why(nic, problem):
    nic.start()
    assert nic.offer(TX, *MALFORMED[problem]) & NEEDS_RESET
    assert problem in nic.log.read_text().splitlines()[-1]
    assert (nic.frames, nic.used(TX)) == (b"", [])


def numbers(bits, *likely):
    return st.one_of(st.sampled_from(likely), st.integers(0, 2**bits - 1))


DESCRIPTORS = st.lists(
    st.tuples(
        numbers(64, 0, 0x1000, BUFFERS, MEMORY - 8),
        numbers(32, 12, 16, 32, 1500),
        numbers(16, *range(8)),
        numbers(16, 0, 1, 2),
    ),
    max_size=QUEUE,
)


@given(DESCRIPTORS, st.lists(numbers(16, 0, 1, 2), max_size=QUEUE), st.binary(max_size=40), st.sampled_from([RX, TX]))
def test_no_ring_crashes_it(nic, descriptors, heads, header, queue):
    nic.start()
    nic.memory[BUFFERS : BUFFERS + len(header)] = header
    nic.wire.sendall(framed(bytes(2000)) * (queue == RX))
    assert nic.offer(queue, descriptors, heads) in (0xF, 0xF | NEEDS_RESET)


def test_a_register_read_may_cross_dma(nic):
    nic.start()
    nic.control.sendall(b'{"execute": "adversary-read", "arguments": {"device": "", "address": 0, "length": 9000}}')
    nic.twin.recv(1, 2)  # MSG_PEEK: the DMA is under way
    nic.send(REGION_READ, struct.pack("<Q2I", STATUS, 4, 1))
    assert len(b64decode(nic.answer()["return"]["data"])) == 9000
    assert nic.vfio.recv(100)[-1] == 0xF


def test_only_a_refusal_by_qemu_is_an_answer(nic):
    assert nic.ask("write", address=MEMORY - 2, data=b64encode(b"edge").decode()) == {"return": {"ok": False}}
    assert nic.ask("read", address=MEMORY - 2, length=4)["return"] == {
        "ok": False,
        "data": b64encode(b"ed\0\0").decode(),
    }
    assert "as far as the IOMMU" in nic.ask("read", address=1 << 50, length=4)["error"]["desc"]


@pytest.mark.parametrize(
    ("name", "arguments", "complaint"),
    [
        ("read", {"address": 0}, "'length' is missing"),
        ("read", {"address": -1, "length": 1}, "'address' has a bad value"),
        ("read", {"address": 0, "length": 2**20 + 1}, "'length' has a bad value"),
        ("write", {"address": 0, "data": "a=b="}, "'data' has a bad value"),
        ("ledger", {"sinse": 0}, "unknown parameter"),
        ("register", {"bar": 4, "offset": 2**64 - 1, "size": 2}, "no such register"),
        ("race-end", {}, "no race"),
        ("explode", {}, "no such command"),
    ],
)
def test_a_malformed_command_gets_an_error(nic, name, arguments, complaint):
    assert complaint in nic.ask(name, **arguments)["error"]["desc"]


VALUES = st.recursive(
    st.none() | numbers(65, 0, 1, 2, 4) | st.floats(allow_nan=False) | st.text() | st.just("AAAA"), st.lists
)
NAMES = st.sampled_from(["device", "address", "length", "data", "since", "bar", "offset", "size", "value", "period"])
COMMANDS = st.builds(
    lambda name, arguments: json.dumps({"execute": f"adversary-{name}", "arguments": arguments}).encode(),
    st.sampled_from(["read", "write", "ledger", "register", "race", "race-end"]),
    st.dictionaries(NAMES, VALUES, max_size=5) | VALUES,
)


@given(COMMANDS, st.integers(0, 200), st.binary(max_size=20))
def test_no_message_crashes_it_or_spoils_the_next_line(nic, command, place, noise):
    nic.control.sendall(command[:place] + noise + command[place + len(noise) :] + b'\n{"execute": "", "id": "next"}')
    answers = list(iter(lambda: (answer := nic.answer()).get("id") != "next" and answer, False))
    assert answers
    assert all(answer.keys() & {"return", "error"} for answer in answers)


def test_an_endless_message_is_refused(nic):
    nic.control.sendall(b'{"execute": "' + b"a" * (3 << 20) + b"\n")
    assert "more than 2 MiB" in nic.answer()["error"]["desc"]


def test_a_bad_command_line(tmp_path):
    done = subprocess.run([builds.build(), "--socket=s", "--wire=w", "--control=c", "--mac=x"], capture_output=True)
    assert (done.returncode, done.stderr) == (2, b"dmagate-nic: x is not a MAC address\n")
