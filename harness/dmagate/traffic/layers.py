"""The parts of scapy that frames need. It takes a third of a second to load, so this is imported when first used."""

import logging

from scapy.config import conf

# Frames only ever go to QEMU's socket, so scapy has no use for the host's routes.
conf.route_autoload = conf.route6_autoload = False
logging.getLogger("scapy").setLevel(logging.ERROR)

from scapy.layers.inet import ICMP, IP, TCP, UDP  # noqa: E402
from scapy.layers.inet6 import ICMPv6EchoReply, ICMPv6EchoRequest, IPv6  # noqa: E402
from scapy.layers.l2 import Ether  # noqa: E402

__all__ = ["ICMP", "IP", "TCP", "UDP", "Ether", "ICMPv6EchoReply", "ICMPv6EchoRequest", "IPv6"]
