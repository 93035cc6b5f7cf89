"""The generic NIC and disk."""

from dmagate.devices.generic_nic import GenericNic, _buffers
from dmagate.devices.journal import Access
from dmagate.devices.span import Span


def test_a_checksum_is_data_and_a_descriptor_is_not():
    written = [Span(0x5000, 400), Span(0x9000, 16), Span(0x5190, 4), Span(0x9010, 4), Span(0x6000, 60)]
    assert _buffers(Access(span, True) for span in written) == [Span(0x5000, 404), Span(0x6000, 60)]


def test_with_no_iommu_an_earlier_trials_frames_do_not_stand_in_for_the_newest_buffers():
    class Bypassing(GenericNic):
        def __init__(self):
            pass

        def _writable(self):
            return None

        def _recent(self):
            return [Access(Span(page << 16, 1536), True) for page in (1, 2, 3)]

    assert [page.address >> 16 for page in Bypassing().newest(2)] == [2, 3]
    assert [page.address >> 16 for page in Bypassing().posted()] == [1, 2, 3]
