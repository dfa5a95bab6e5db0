"""python random_changes.py SEED [all]: change the files here at random, and print a digest of all that it saw.

`all` adds what a script can tell from the real thing: hard links to the user's files, and the modes of folders.
"""

import errno
import hashlib
import mmap
import os
import random
import sys

NAMES = ["best.pt", "last.pt", "train.log", "empty", "latest", "new", "out", "out/a", "out/b", "out/deep", "out/deep/c"]
NAMES += ["new/a", "out/../best.pt", "out/", "latest/a", "last.pt/"]
chance = random.Random(int(sys.argv[1]))


def write(path, flags, mode=0o666):
    descriptor = os.open(path, flags, mode)
    try:
        os.write(descriptor, chance.randbytes(chance.randrange(40)))
        if chance.random() < 0.2:
            os.ftruncate(descriptor, 3)
    finally:
        os.close(descriptor)


def through_memory(path):
    with open(path, "r+b") as file:
        if os.fstat(file.fileno()).st_size:
            mmap.mmap(file.fileno(), 0)[0] = 33


def view():
    for folder, folders, files in os.walk("."):
        folders.sort()
        for path in sorted(os.path.join(folder, name) for name in folders + files):
            if os.path.islink(path):
                yield path, os.readlink(path)
            elif os.path.isfile(path) and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    yield path, os.stat(path).st_mode, file.read()
            else:
                yield path, os.path.isdir(path)


CHANGES = [
    lambda a, b: write(a, os.O_WRONLY | os.O_CREAT | os.O_TRUNC),
    lambda a, b: write(a, os.O_WRONLY | os.O_CREAT | os.O_APPEND),
    lambda a, b: write(a, os.O_RDWR),
    lambda a, b: write(a, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444),
    lambda a, b: through_memory(a),
    lambda a, b: os.truncate(a, 2),
    lambda a, b: os.unlink(a),
    lambda a, b: os.rmdir(a),
    lambda a, b: os.mkdir(a),
    lambda a, b: os.rename(a, b),
    lambda a, b: os.rename(a, b),
    lambda a, b: os.symlink(os.path.basename(a.rstrip("/")), b),
    lambda a, b: (os.path.isdir(a) and not sys.argv[2:]) or os.chmod(a, chance.choice([0o700, 0o555, 0o755])),
    lambda a, b: os.utime(a, (chance.randrange(99), chance.randrange(99))),
    *([lambda a, b: os.link(a, b)] if sys.argv[2:] else []),
]

os.umask(0o027)
seen = []
for _ in range(80):
    number, first, second = chance.randrange(len(CHANGES)), chance.choice(NAMES), chance.choice(NAMES)
    try:
        CHANGES[number](first, second)
        seen.append((number, first, second, "done", list(view())))
    except OSError as error:
        # Where several errors apply, which one comes is the kernel's own affair.
        seen.append((number, first, second, "missing" if error.errno == errno.ENOENT and number < 9 else "failed"))
print(sum(each[3] == "done" for each in seen), hashlib.sha256(repr(seen).encode()).hexdigest())
