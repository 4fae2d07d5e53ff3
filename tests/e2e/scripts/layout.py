"""Writes a small OCI layout with two layers, around the host's static BusyBox.

Arguments: the directory, the architecture to claim.
"""

import gzip
import hashlib
import io
import json
import os
import sys
import tarfile

root, architecture = sys.argv[1:]
os.makedirs(f"{root}/blobs/sha256")


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def blob(kind, data):
    with open(f"{root}/blobs/{digest(data).replace(':', '/')}", "wb") as file:
        file.write(data)
    return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(data), "size": len(data)}


def layer(entries):
    """Bytes are a file, text is a link, and None is a directory."""
    whole = io.BytesIO()
    with tarfile.open(fileobj=whole, mode="w") as tar:
        for name, body in entries.items():
            entry = tarfile.TarInfo(name)
            entry.mode = 0o755
            if isinstance(body, bytes):
                entry.size = len(body)
            else:
                entry.type, entry.linkname = tarfile.SYMTYPE if body else tarfile.DIRTYPE, body or ""
            tar.addfile(entry, io.BytesIO(body) if entry.size else None)
    return whole.getvalue()


layers = [
    layer(
        {"bin/busybox": open("/bin/busybox", "rb").read()}
        | {f"bin/{name}": "busybox" for name in "sh cat id find sort mount mkdir grep touch stat".split()}
        | {"etc/passwd": b"root:x:0:0::/root:/bin/sh\napp:x:1000:1001::/home/app:/bin/sh\n"}
        | {"run/app": None}
        | {"etc/group": b"app:x:1001:\nstaff:x:50:other,app\n"}
        | {f"data/{name}": b"old" for name in "kept gone emptied/old emptied/deep/old tree/old file replaced/old".split()}
    ),
    layer(
        {"data/.wh.gone": b"", "data/.wh.tree": b"", "data/emptied/deep/new": b"", "data/emptied/.wh..wh..opq": b""}
        | {"data/file": None, "data/file/new": b"", "data/replaced": b"now a file", "data/kept": b"new"}
    ),
]
config = {
    "os": "linux",
    "architecture": architecture,
    "config": {"Env": ["PATH=/bin", "GREETING=a=b"], "WorkingDir": "/srv/app", "User": "app"},
    "rootfs": {"type": "layers", "diff_ids": [digest(data) for data in layers]},
}
manifest = {
    "schemaVersion": 2,
    "mediaType": "application/vnd.oci.image.manifest.v1+json",
    "config": blob("config.v1+json", json.dumps(config).encode()),
    "layers": [blob("layer.v1.tar+gzip", gzip.compress(data, 1)) for data in layers],
}
entry = blob("manifest.v1+json", json.dumps(manifest).encode())
entry["annotations"] = {"org.opencontainers.image.ref.name": "v1"}
json.dump({"schemaVersion": 2, "manifests": [entry]}, open(f"{root}/index.json", "w"))
json.dump({"imageLayoutVersion": "1.0.0"}, open(f"{root}/oci-layout", "w"))
print(manifest["layers"][0]["digest"].split(":")[1])
