import hashlib
import io
import random
import re

MIB = 1 << 20
SIZE = 1024 * MIB


class Noise(io.RawIOBase):
    """SIZE bytes that are never all in memory."""

    def __init__(self):
        self.left, self.random, self.digest = SIZE, random.Random(1), hashlib.sha256()

    def readable(self):
        return True

    def readinto(self, buffer):
        data = self.random.randbytes(min(len(buffer), self.left))
        buffer[: len(data)] = data
        self.left -= len(data)
        self.digest.update(data)
        return len(data)


def test_a_gibibyte_streams_both_ways(sandbox):
    noise, received = Noise(), hashlib.sha256()
    sandbox.files.write("large", io.BufferedReader(noise), request_timeout=0)
    assert sandbox.files.get_info("large").size == SIZE
    for chunk in sandbox.files.read("large", format="stream", request_timeout=0):
        received.update(chunk)
    assert received.digest() == noise.digest.digest()

    peak = int(re.search(r"VmHWM:\s+(\d+) kB", sandbox.files.read("/proc/1/status"))[1]) / 1024
    print(f"peak memory of the guest daemon: {peak:.0f} MiB")
    assert peak < 64
