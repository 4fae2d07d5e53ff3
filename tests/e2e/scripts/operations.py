"""Does seeded random things to the files in a directory, and prints each result and then all that is there.

Arguments: the directory, the seed, the number of operations.
"""

import ctypes
import errno
import mmap
import os
import random
import stat
import sys
import zlib

os.chdir(sys.argv[1])
os.umask(0o002)
dice = random.Random(int(sys.argv[2]))
libc = ctypes.CDLL(None, use_errno=True)
handles = []


def path():
    return "/".join(dice.choice(["a", "b", "c", "é d"]) for _ in range(dice.choice([1, 1, 2, 2, 3])))


def handle():
    return dice.choice(handles) if handles else 999


def data():
    return dice.randbytes(dice.choice([1, 100, 5000, 300_000]))


def offset():
    return dice.choice([0, 1, 4095, 70_000])


def describe(found):
    size = None if stat.S_ISDIR(found.st_mode) else found.st_size
    return oct(found.st_mode), size, found.st_nlink * (size is not None)


def open_file():
    flags = dice.choice([os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR])
    flags |= dice.choice([0, os.O_CREAT, os.O_CREAT, os.O_CREAT | os.O_EXCL, os.O_CREAT | os.O_TRUNC, os.O_APPEND])
    opened = os.open(path(), flags, dice.choice([0o666, 0o444, 0o755]))
    if not stat.S_ISREG(os.fstat(opened).st_mode):
        return os.close(opened)
    handles.append(opened)
    if len(handles) > 6:
        os.close(handles.pop(dice.randrange(7)))


def exchange():
    if libc.renameat2(-100, path().encode(), -100, path().encode(), dice.choice([1, 2])):
        raise OSError(ctypes.get_errno(), "")


def write_mapped():
    with mmap.mmap(handle(), 0) as mapping:
        mapping[dice.randrange(len(mapping))] = dice.randrange(256)


def set_time():
    name = path()
    os.utime(name, ns=(0, dice.randrange(10**18)), follow_symlinks=False)
    return os.lstat(name).st_mtime_ns


def mkdir():
    os.mkdir(path(), dice.choice([0o777, 0o555]))


OPERATIONS = {
    "open": (8, open_file),
    "mkdir": (4, mkdir),
    "write": (4, lambda: os.write(handle(), data())),
    "pwrite": (2, lambda: os.pwrite(handle(), data(), offset())),
    "read": (4, lambda: zlib.crc32(os.pread(handle(), 400_000, offset()))),
    "map": (2, write_mapped),
    "ftruncate": (1, lambda: os.ftruncate(handle(), offset())),
    "truncate": (1, lambda: os.truncate(path(), offset())),
    "fallocate": (1, lambda: os.posix_fallocate(handle(), offset(), 5000)),
    "fsync": (1, lambda: os.fsync(handle())),
    "fstat": (2, lambda: describe(os.fstat(handle()))),
    "stat": (2, lambda: describe(os.stat(path()))),
    "same": (1, lambda: os.path.samefile(path(), path())),
    "list": (2, lambda: sorted(os.listdir(path()))),
    "unlink": (4, lambda: os.unlink(path())),
    "rmdir": (2, lambda: os.rmdir(path())),
    "rename": (4, lambda: os.rename(path(), path())),
    "exchange": (2, exchange),
    "link": (2, lambda: os.link(path(), path(), follow_symlinks=False)),
    "symlink": (1, lambda: os.symlink(path(), path())),
    "readlink": (1, lambda: os.readlink(path())),
    "chmod": (2, lambda: os.chmod(path(), dice.choice([0, 0o400, 0o644, 0o1777]))),
    "access": (1, lambda: os.access(path(), dice.choice([os.R_OK, os.W_OK, os.X_OK]))),
    "utime": (1, set_time),
    "setxattr": (1, lambda: os.setxattr(path(), "user.note", dice.randbytes(9), dice.randrange(3))),
    "getxattr": (1, lambda: os.getxattr(path(), "user.note")),
}

for name in dice.choices(list(OPERATIONS), [weight for weight, _ in OPERATIONS.values()], k=int(sys.argv[3])):
    try:
        print(name, OPERATIONS[name][1]())
    except OSError as error:
        print(name, errno.errorcode[error.errno])
    except ValueError:
        print(name, "empty")
for top, directories, files in sorted(os.walk(".")):
    for name in sorted(os.path.join(top, name) for name in directories + files):
        found = os.lstat(name)
        print(name, describe(found), stat.S_ISREG(found.st_mode) and zlib.crc32(open(name, "rb").read()))
