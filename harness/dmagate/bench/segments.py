"""Reads TCP segments on the relay, and merges them as a NIC with LRO does. scapy would take longer than the guest."""

import struct
from collections import deque

IP, TCP = 14, 34  # where the headers start
ACK, PUSH = 0x10, 0x08


def tcp_payload(frame: bytes) -> int:
    if len(frame) < 54 or frame[12:15] != b"\x08\x00\x45" or frame[23] != 6:
        return 0
    return int.from_bytes(frame[16:18], "big") - 20 - 4 * (frame[46] >> 4)


def is_bare_ack(frame: bytes) -> bool:
    return frame[23:24] == b"\x06" and frame[47:48] == b"\x10" and not tcp_payload(frame)


def _is_data(frame: bytes) -> bool:
    return tcp_payload(frame) > 0 and frame[47] & ~PUSH == ACK


def _sequence(frame: bytes) -> int:
    return int.from_bytes(frame[38:42], "big")


def _split(frame: bytes) -> tuple[bytes, bytes]:
    start = TCP + 4 * (frame[46] >> 4)
    return frame[:start], frame[start : start + tcp_payload(frame)]


def _built(headers: bytes, sequence: int, payload: bytes) -> bytes:
    """TCP's checksum is left wrong, since the NIC tells its driver that it has checked that."""
    frame = bytearray(headers)
    struct.pack_into(">H", frame, 16, len(headers) - IP + len(payload))
    struct.pack_into(">I", frame, 38, sequence % (1 << 32))
    frame[24:26] = bytes(2)
    struct.pack_into(">H", frame, 24, -sum(struct.unpack_from(">10H", frame, IP)) % 0xFFFF)
    return bytes(frame) + payload


def merge(waiting: deque[bytes], most: int) -> None:
    """Fill the first of a stream's frames up to `most` bytes of payload, from those that continue it."""
    if not waiting or not _is_data(waiting[0]):
        return
    (headers, payload), start = _split(waiting[0]), _sequence(waiting.popleft())
    while len(payload) < most and waiting and _is_data(later := waiting[0]):
        if _sequence(later) != (start + len(payload)) % (1 << 32):
            break
        headers, more = _split(waiting.popleft())  # which has the latest acknowledgement and window
        payload += more
    if len(payload) > most:
        waiting.appendleft(_built(headers, start + most, payload[most:]))
    waiting.appendleft(_built(headers, start, payload[:most]))
