"""A network whose packets take a set time to arrive, for kernels that have no netem.

Each host is a network namespace with a TAP device. A process of its own, which sleeps between
frames, carries them from one device to another.
"""

import fcntl
import os
import select
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack, contextmanager, suppress

from support.namespaces import CABLE, Namespace, ipv4

TUNSETIFF, IFF_TAP, IFF_NO_PI = 0x400454CA, 0x2, 0x1000
#: Jumbo frames, so that there are few to carry.
MTU = 9000
HEADER_BYTES = 18


def is_available():
    probe = ["unshare", "--net", "ip", "tuntap", "add", "mode", "tap"]
    try:
        return sys.platform == "linux" and not subprocess.call(probe, stderr=subprocess.DEVNULL)
    except FileNotFoundError:
        return False


def _plug_in(host, number):
    """Returns the switch's end of the host's cable."""
    with host.entered():
        port = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(port, TUNSETIFF, struct.pack("16sH22x", CABLE.encode(), IFF_TAP | IFF_NO_PI))
    # An address of the kernel's choosing would be unusable for its first two seconds.
    host.ip(f"link set {CABLE} addrgenmode none mtu {MTU}")
    host.ip(f"link set {CABLE} up")
    host.ip(f"address add fe80::{number}/64 dev {CABLE} nodad")
    host.ip(f"address add {ipv4(number)}/24 dev {CABLE}")
    return port


@contextmanager
def delayed_lan(count, seconds):
    """Hosts, numbered from 1, that are `seconds` apart each way."""
    with ExitStack() as stack:
        hosts, ports = [], []
        for number in range(1, count + 1):
            hosts.append(host := Namespace())
            stack.callback(host.holder.communicate)
            ports.append(_plug_in(host, number))
            stack.callback(os.close, ports[-1])
        switch = subprocess.Popen(
            [sys.executable, "-m", __name__, str(seconds), *map(str, ports)],
            cwd=os.path.dirname(os.path.dirname(__file__)),
            stdin=subprocess.PIPE,
            pass_fds=ports,
        )
        stack.callback(switch.communicate)
        yield hosts


def carry(seconds, ports):
    """Until standard input closes. TCP's windows bound the frames that are on their way."""
    on_their_way, port_of = deque(), {}
    while True:
        wait = max(0, on_their_way[0][0] - time.monotonic()) if on_their_way else None
        for port in select.select([sys.stdin, *ports], [], [], wait)[0]:
            if port is sys.stdin:
                return
            frame = os.read(port, MTU + HEADER_BYTES)
            destination, source = frame[:6], frame[6:12]
            port_of[source] = port
            sinks = {port_of[destination]} if destination in port_of else set(ports)
            on_their_way.append((time.monotonic() + seconds, sinks - {port}, frame))
        while on_their_way and on_their_way[0][0] <= time.monotonic():
            _, sinks, frame = on_their_way.popleft()
            for sink in sinks:
                # A device that is down loses the frame.
                with suppress(OSError):
                    os.write(sink, frame)


if __name__ == "__main__":
    carry(float(sys.argv[1]), [int(port) for port in sys.argv[2:]])
