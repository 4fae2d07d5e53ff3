"""Makes a few random edits to the one .py file here, and now and then renames it. The argument is the seed."""

import glob
import os
import random
import sys

seed = sys.argv[1]
random.seed(seed)
(path,) = glob.glob("*.py")
lines = open(path).readlines()
if random.random() < 0.1 and len(lines) > 20:
    os.remove(path)
    path = f"renamed_{seed}.py"
for edit in range(random.randint(1, 3)):
    start = random.randint(0, len(lines))
    if random.random() < 0.15:
        new = lines[start : start + 3]
        del lines[start : start + 3]
        start = end = random.randint(0, len(lines))
    else:
        texts = [f"    value = {seed}_{edit}_{index}\n" for index in range(4)] + ["\n", "    return value\n"]
        new, end = random.choices(texts, k=random.randint(0, 4)), start + random.randint(0, 2)
    lines[start:end] = new
open(path, "w").writelines(lines)
