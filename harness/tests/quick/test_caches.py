"""The plugin's caches, against one plain cache for each size, and the relay's merging of segments."""

import ctypes
import subprocess
from collections import Counter, OrderedDict, deque
from ctypes import c_bool, c_int, c_uint64

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scapy.layers.inet import IP, TCP
from scapy.layers.l2 import Ether

from dmagate.bench import segments
from dmagate.machine import plugins
from dmagate.sources.changes import CHANGES

SIZES, DEVICE, PAGE = (1, 2, 3, 5, 8), plugins.CPUS, 4096


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder, built = CHANGES["qemu"].overlay / "contrib/plugins/dmagate", tmp_path_factory.mktemp("c") / "caches.so"
    subprocess.run(["gcc", "-shared", "-fPIC", folder / "llc.c", folder / "iotlb.c", "-o", built], check=True)
    loaded = ctypes.CDLL(str(built))
    loaded.llc_cpu_access.argtypes = c_int, c_uint64, c_bool
    loaded.llc_device_access.argtypes = c_uint64, c_uint64, c_bool
    loaded.iotlb_translate.argtypes = c_int, c_uint64, c_uint64
    loaded.iotlb_invalidate.argtypes = c_int, c_uint64, c_uint64, c_bool
    return loaded


def plain_llc(size, accesses):
    held, reads, writes = OrderedDict(), Counter(), Counter()  # a line's value is its writer, if it is dirty
    for who, line, write in accesses:
        reads[who] += line not in held and not (who == DEVICE and write)
        if write or who != DEVICE:
            writer = held.pop(line, None)
            held[line] = who if write else writer
        if len(held) > size:
            writes[held.popitem(last=False)[1]] += 1
    return [(reads[who], writes[who]) for who in range(DEVICE + 1)]


@given(st.lists(st.tuples(st.sampled_from([0, 1, DEVICE]), st.integers(0, 11), st.booleans()), min_size=30))
def test_the_last_level_cache_counts_as_one_of_each_size_would(library, accesses):
    counts = plugins.LlcCounts(sizes=plugins.Sizes(*SIZES))
    library.llc_start(ctypes.byref(counts))
    for who, line, write in accesses:
        if who == DEVICE:
            library.llc_device_access(line * 64 + 3, line * 64 + 63, write)
        else:
            library.llc_cpu_access(who, line * 64 + 5, write)
    for place, size in enumerate(SIZES):
        found = [(counts.reads[who][place], counts.writes[who][place]) for who in range(DEVICE + 1)]
        assert found == plain_llc(size, accesses)


def test_only_the_first_line_of_a_stream_is_scattered(library):
    counts = plugins.LlcCounts(sizes=plugins.Sizes(4))
    library.llc_start(ctypes.byref(counts))
    for line in (*range(100, 110), 200, 300):
        library.llc_cpu_access(0, line * 64, False)
    assert (counts.reads[0][0], counts.scattered[0][0]) == (12, 3)


def plain_iotlb(size, events):
    held, misses = OrderedDict(), 0
    for domain, page, invalidated in events:
        if invalidated:
            held = OrderedDict((key, 1) for key in held if key[0] != domain or not page <= key[1] < page + invalidated)
            continue
        misses += not held.pop((domain, page), 0) and domain == 1
        held[domain, page] = 1
        if len(held) > size:
            held.popitem(last=False)
    return misses


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(0, 6), st.sampled_from([0, 0, 0, 0, 1, 3])), min_size=30))
def test_the_iotlb_counts_as_one_of_each_size_would(library, events):
    counts = plugins.IotlbCounts(sizes=plugins.Sizes(*SIZES), domain=1)
    library.iotlb_start(ctypes.byref(counts))
    for domain, page, invalidated in events:
        if invalidated:
            library.iotlb_invalidate(domain, page * PAGE, (page + invalidated) * PAGE - 1, False)
        else:
            library.iotlb_translate(domain, page * PAGE, (page + 1) * PAGE - 1)
    own = [event for event in events if event[0] == 1]
    assert counts.misses[0][: len(SIZES)] == [plain_iotlb(size, events) for size in SIZES]
    assert counts.misses[1][: len(SIZES)] == [plain_iotlb(size, own) for size in SIZES]


def test_a_walk_skips_the_levels_that_are_cached_or_absent(library):
    counts = plugins.IotlbCounts(sizes=plugins.Sizes(64), domain=1)
    library.iotlb_start(ctypes.byref(counts))

    def missed(first, size=PAGE):
        before = [each[0] for each in counts.misses]
        library.iotlb_translate(1, first, first + size - 1)
        return [each[0] - old for each, old in zip(counts.misses, before, strict=True)][1:]

    assert [missed(0), missed(PAGE), missed(2 << 20), missed(4 << 20, 2 << 20)] == [
        [1, 1, 1, 1],
        [1, 0, 0, 0],
        [1, 1, 0, 0],
        [1, 0, 0, 0],
    ]
    library.iotlb_invalidate(1, 0, PAGE - 1, False)
    assert missed(0) == [1, 0, 0, 0]
    library.iotlb_invalidate(-1, 0, PAGE - 1, True)
    assert missed(0) == [1, 1, 1, 1]


def segment(sequence, payload, flags="A"):
    headers = Ether(src="2:0:0:0:0:1", dst="2:0:0:0:0:2") / IP(src="10.0.0.1", dst="10.0.0.2")
    return bytes(headers / TCP(seq=sequence % (1 << 32), flags=flags, options=[("Timestamp", (1, 2))]) / payload)


@given(st.lists(st.binary(min_size=1, max_size=30), min_size=1, max_size=5), st.sampled_from([7, (1 << 32) - 20]))
def test_merging_keeps_the_stream_and_fills_each_segment(pieces, start):
    stream, most = b"".join(pieces), 25
    waiting = deque(segment(start + len(b"".join(pieces[:place])), piece, "PA") for place, piece in enumerate(pieces))
    for offset in range(0, len(stream), most):
        segments.merge(waiting, most)
        frame = waiting.popleft()
        wanted = segment(start + offset, stream[offset : offset + most], "PA")
        assert frame[:50] + frame[52:] == wanted[:50] + wanted[52:]  # but for TCP's checksum
    assert not waiting


@pytest.mark.parametrize(
    "second", [segment(3, b"gap"), segment(2, b"end", "FA"), segment(2, b""), b"short"], ids=range(4)
)
def test_only_plain_data_that_follows_is_merged(second):
    waiting = deque([segment(0, b"ab"), second])
    segments.merge(waiting, 100)
    assert (segments.tcp_payload(waiting[0]), waiting[1]) == (2, second)
