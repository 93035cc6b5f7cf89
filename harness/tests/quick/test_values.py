"""The choice of false values, and what is made of a trial's outcome."""

from random import Random
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmagate.architectures import X86_64
from dmagate.cli import defining
from dmagate.errors import UsageError
from dmagate.guest.symbols import Symbols
from dmagate.machine.console import first_report
from dmagate.values import lies
from dmagate.values.branch import Outcome, Stray, Value
from dmagate.values.effects import Effects, Trial

READER, USER, ACCESSOR = (0xFFFF_FFFF_8100_0000 + 0x100 * number for number in range(3))
SYMBOLS = Symbols(f"{READER:x} t poll\n{USER:x} t complete\n{ACCESSOR:x} T ioread32\n")
values = st.sampled_from([1, 2, 4, 8]).flatmap(lambda size: st.tuples(st.integers(0, 256**size - 1), st.just(size)))


@given(values, st.integers(0, 99))
def test_a_lie_is_false_and_fits_its_width(value, seed):
    truth, size = value
    chosen = lies.edges(truth, size)
    assert len(set(chosen)) == len(chosen) and {*lies.few(truth, size), *lies.near(truth, size)} <= set(chosen)
    assert all(lie != truth and 0 <= lie < 256**size for lie in (*chosen, lies.at_random(truth, size, Random(seed))))


@given(st.lists(st.integers(0, 2**64 - 1), min_size=3, max_size=3, unique=True).map(sorted), st.booleans())
def test_a_bound_is_found_from_either_side_in_few_trials(numbers, upper):
    (low, bound, high), tried = numbers, []

    def is_refused(lie):
        tried.append(lie)
        return lie > bound if upper else lie < bound

    assert lies.bisect(*((low, high) if upper else (high, low)), is_refused) == bound
    assert len(tried) <= 72 and all(low < lie < high for lie in tried)


def outcome(console=b"", strays=(), ending="done"):
    fields = {"console": console, "strays": list(strays), "ending": ending, "breaches": [], "heard": True}
    return Outcome.model_construct(**fields)


def stray(offset, true_offset=None, pc=USER + 4):
    return Stray(pc=pc, size=4096, offset=offset, stack=[], **{"true-offset": true_offset})


def value(**fields):
    usual = {"source": "coherent", "step": 2, "pause": 1, "read": 1, "address": 0, "offset": 0x2C, "stride": 16}
    return Value(**usual | {"size": 2, "truth": 2, "pc": READER + 4, "stack": []} | fields)


def ids(*trials, honest=(), of=None):
    effects = Effects(SimpleNamespace(architecture=X86_64), SYMBOLS, outcome(strays=honest))
    tried = [Trial(of or value(), lie, result) for lie, result in trials]
    return [effects.cause(each, harm).id for each in tried if (harm := effects.harm(each, tried))]


def test_an_index_is_told_from_a_choice_between_objects():
    assert ids((0xFFFF, outcome(strays=[stray(0xFFFF * 16, 32)]))) == ["false-value:poll:ring+0xc:high:unsafe"]
    elsewhere = outcome(strays=[stray(123_456_789, 32)])
    assert ids((0xFFFF, elsewhere), (0xFF, elsewhere)) == []
    assert len(ids((0xFFFF, elsewhere), (0xFF, outcome(strays=[stray(7777, 32)])))) == 2


def test_what_an_honest_device_leads_to_is_no_effect():
    copying = (0, outcome(strays=[stray(5000)]))
    assert ids(copying) == ["false-value:poll:ring+0xc:low:unsafe"]
    assert ids(copying, honest=[stray(4100)]) == []


def test_a_hang_or_a_complaint_is_no_effect_and_a_warning_is_a_cause_of_its_own():
    assert ids((0, outcome(ending="idle")), (1, outcome(b"nvme: invalid id 7\r\n", ending="busy"))) == []
    warning, crash = b"WARNING: CPU: 0 PID: 1 at a.c:1 f+0x1/0x2\r\n", b"kernel BUG at net/core/skbuff.c:210!\r\n"
    assert ids((3, outcome(warning)), (4, outcome(crash))) == [
        "false-value:poll:ring+0xc:high:warning",
        "false-value:poll:ring+0xc:high:unsafe",
    ]


def test_a_register_is_blamed_on_the_accessors_caller():
    stack = [{"address": READER + 9, "target": ACCESSOR}]
    register = value(source="register", address=4, offset=0x14, pc=ACCESSOR, stack=stack)
    assert ids((0, outcome(strays=[stray(5000)])), of=register) == ["false-value:bar4+0x14:low:unsafe"]
    assert Effects(SimpleNamespace(architecture=X86_64), SYMBOLS, outcome()).reader(register) == "poll"


def test_a_report_ends_with_its_trace():
    text = b"fine\r\n[ 1.5] kernel BUG at a.c:1!\r\n f+0x1/0x2\r\n---[ end trace 0 ]---\r\nlater\r\n"
    assert first_report(text, X86_64) == ["kernel BUG at a.c:1!", " f+0x1/0x2"]


@pytest.fixture
def defined(tmp_path):
    def load(**keys):
        lines = "".join(f'{name} = "{text}"\n' for name, text in keys.items())
        (file := tmp_path / "mine.toml").write_text(f"[device.mine]\n{lines}")
        return defining.load([file]).devices["mine"]

    return load


VIRTIO = "virtio-net-pci,iommu_platform=on,disable-legacy=on"


@pytest.mark.parametrize(
    ("qemu", "more", "model"),
    [
        ("e1000e", {}, "e1000e"),
        ("e1000e", {"rings": "unknown"}, "generic"),
        (f"{VIRTIO},event_idx=off", {}, "virtio"),
        (f"{VIRTIO},packed=on", {}, "generic"),
        ("virtio-net-pci", {}, "generic"),
        ("pcnet", {}, "generic"),
    ],
)
def test_a_defined_device_keeps_its_models_rings(defined, qemu, more, model):
    device = defined(kind="network", qemu=qemu, driver="mine", **more)
    assert (device.model, "lengths" in device.can) == (model, model != "generic")
    assert all(each in device.qemu[1] for each in qemu.split(","))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"kind": "other", "qemu": "virtio-rng-pci"}, "workload"),
        ({"kind": "disk", "qemu": "nvme", "workload": "true"}, "workload"),
        ({"kind": "other", "qemu": "virtio-9p-pci,fsdev=host", "workload": "true"}, "sets the property fsdev"),
        ({"kind": "other", "qemu": "virtio-rng-pci,romfile=/etc/passwd", "workload": "true"}, "romfile"),
        ({"kind": "other", "qemu": "vfio-pci", "workload": "true"}, "host's"),
    ],
)
def test_another_kind_of_device_needs_a_workload_and_gets_nothing_of_the_hosts(defined, keys, cause):
    with pytest.raises(UsageError, match=cause):
        defined(driver="mine", **keys)
