"""Rewrites random pages of its memory and of a file, and checks others against their sums, until it is killed.

usage: churn.py CPU. Each step number goes to /dev/shm/steps-CPU. On a mismatch it ends.
"""
import mmap
import os
import random
import sys
import time
import zlib

CPU, PAGE, PAGES = int(sys.argv[1]), 4096, 512
os.sched_setaffinity(0, {CPU})
memory, sums = bytearray(PAGE * PAGES), [zlib.crc32(bytes(PAGE))] * PAGES
# Past the guest's cache, so that the disk itself writes to the pages that are read into.
file, pool = os.open(f"/root/churn-{CPU}", os.O_CREAT | os.O_RDWR | os.O_DIRECT), mmap.mmap(-1, PAGE * PAGES)
os.ftruncate(file, PAGE * PAGES)
steps = os.open(f"/dev/shm/steps-{CPU}", os.O_CREAT | os.O_WRONLY)


def page(of, index):
    return memoryview(of)[index * PAGE :][:PAGE]


for step in range(10**9):
    changed, loaded = random.sample(range(PAGES), 2)
    page(memory, changed)[:] = page(pool, changed)[:] = data = random.randbytes(PAGE)
    sums[changed] = zlib.crc32(data)
    os.pwritev(file, [page(pool, changed)], changed * PAGE)
    # From here on only the disk's write keeps this page right.
    page(pool, changed)[:] = bytes(PAGE)
    os.preadv(file, [page(pool, changed)], changed * PAGE)
    os.preadv(file, [page(pool, loaded)], loaded * PAGE)
    for index in range(step % 16, PAGES, 16):
        assert zlib.crc32(page(memory, index)) == zlib.crc32(page(pool, index)) == sums[index], (step, index)
    os.pwrite(steps, b"%12d" % step, 0)
    time.sleep(0.02)
