"""usage: both_sides.py DIRECTORY SEED COUNT

Makes COUNT random changes among a few names, and prints each result. It then prints all that can be seen: each listing,
and the attributes and content of each possible path, whether or not it exists. So a kernel caches them all.
"""
import errno, itertools, os, random, stat, sys, zlib

os.chdir(sys.argv[1])
os.umask(0o022)
chance = random.Random(int(sys.argv[2]))
PATHS = ["/".join(parts) for depth in (1, 2, 3) for parts in itertools.product("abc", repeat=depth)]


def attempt(call, *arguments):
    try:
        return call(*arguments)
    except OSError as error:
        return errno.errorcode[error.errno]


def write(path, mode, data):
    with open(path, mode) as file:
        file.write(data)


def create(path, data, mode):
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
    os.write(descriptor, data)
    os.fchmod(descriptor, mode)
    os.close(descriptor)


def describe(path):
    found = os.lstat(path)
    if stat.S_ISDIR(found.st_mode):
        return sorted(os.listdir(path))
    if stat.S_ISLNK(found.st_mode):
        return os.readlink(path)
    with open(path, "rb") as file:
        return oct(found.st_mode), found.st_size, found.st_nlink, zlib.crc32(file.read())


for _ in range(int(sys.argv[3])):
    one, other = (chance.choice(PATHS[: chance.choice([3, 12, 12, 39])]) for _ in range(2))
    data, mode = chance.randbytes(chance.choice([1, 5, 5, 9000])), chance.choice([0o600, 0o644, 0o755])
    call, *arguments = chance.choice(
        [(os.mkdir, one)] * 3
        + [(write, one, "wb", data), (write, one, "ab", data), (write, one, "r+b", data), (create, one, data, mode)]
        + [(os.rename, one, other)] * 2
        + [(os.unlink, one), (os.rmdir, one), (os.truncate, one, 3), (os.chmod, one, mode | 0o700), (os.link, one, other)]
        + [(os.symlink, f"missing/{len(data)}", one)]
    )
    print(call.__name__, one, other, attempt(call, *arguments))
for path in [".", *PATHS]:
    print(path, attempt(describe, path))
