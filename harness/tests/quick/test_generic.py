"""The generic NIC and disk."""

from dmagate.devices.generic_nic import _buffers
from dmagate.devices.journal import Access
from dmagate.devices.span import Span


def test_a_checksum_is_data_and_a_descriptor_is_not():
    written = [Span(0x5000, 400), Span(0x9000, 16), Span(0x5190, 4), Span(0x9010, 4), Span(0x6000, 60)]
    assert _buffers(Access(span, True) for span in written) == [Span(0x5000, 404), Span(0x6000, 60)]
