"""Verifies an exported log from its description in docs/log.md alone, and prints its head."""

import hashlib
import json
import sys

head = "0" * 64
for seq, line in enumerate(sys.stdin.buffer, 1):
    entry = json.loads(line)
    claimed = entry.pop("hash")
    assert (entry["seq"], entry["prev_hash"]) == (seq, head), seq
    text = json.dumps(entry, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    head = hashlib.sha256(text.encode()).hexdigest()
    assert head == claimed, seq
print(head)
