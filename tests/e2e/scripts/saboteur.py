"""Does to the guest agent what its argument says. It runs as root, inside a machine."""
import ctypes
import os
import random
import sys
import time

PTRACE_ATTACH, PIDFD_GETFD = 16, 438
libc = ctypes.CDLL(None, use_errno=True)


def hang():
    assert libc.ptrace(PTRACE_ATTACH, 1, 0, 0) == 0
    time.sleep(600)


def kill():
    with open("/proc/1/maps") as maps, open("/proc/1/mem", "r+b", buffering=0) as memory:
        code = next(line for line in maps if " r-xp " in line)
        start, end = (int(address, 16) for address in code.split()[0].split("-"))
        memory.seek(start)
        memory.write(b"\xf4" * (end - start))


def number(value):
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)


def frame(message):
    return b"\0" + b"".join(bytes([len(run) + 1]) + run for run in message.split(b"\0")) + b"\0"


def unframe(stuffed):
    runs = []
    while stuffed:
        runs.append(stuffed[1 : stuffed[0]])
        stuffed = stuffed[stuffed[0] :]
    return b"\0".join(runs)


def agents_port():
    port = next(int(fd) for fd in os.listdir("/proc/1/fd") if "vport" in os.readlink(f"/proc/1/fd/{fd}"))
    return libc.syscall(PIDFD_GETFD, os.pidfd_open(1), port, 0)


def impersonate():
    """Takes the agent's place, and answers each resume as one of protocol 100."""
    port = agents_port()
    assert libc.ptrace(PTRACE_ATTACH, 1, 0, 0) == 0
    while True:
        for message in map(unframe, os.read(port, 1 << 16).split(b"\0")):
            if message[:1] == b"\0":
                os.write(port, frame(b"\1" + message[1:17] + number(100)))
        time.sleep(0.05)


def flood():
    channel = open(agents_port(), "wb")
    random.seed(1)
    channel.write(b"\1" * (40 << 20))
    channel.write(random.randbytes(2 << 20))
    channel.write(b"".join(frame(bytes([kind % 9]) + random.randbytes(kind % 40)) for kind in range(5000)))
    for index in range(6000):
        host = b"h%d.test" % index
        channel.write(frame(b"\5" + number(1 << 30 | index) + number(len(host)) + host + number(80)))
        if index % 300 == 0:
            channel.flush()
            time.sleep(0.1)
    channel.flush()


globals()[sys.argv[1]]()
