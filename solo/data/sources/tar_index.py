"""Listing the members of a tar file.

It is also run as a script, in a process for each shard, because `tarfile` holds the GIL. So it
imports only the standard library.
"""

import json
import os
import sys
import tarfile
from typing import Any


def read_headers(path: str) -> dict[str, Any]:
    """`files` as [name, offset, size] and the text of the `.cls` files as `labels`, or `error`."""
    files = []
    labels = {}
    try:
        with tarfile.open(path, "r:") as archive:
            for member in archive:
                name = member.name.removeprefix("./")
                if member.isfile() and name.endswith(".cls"):
                    file = archive.extractfile(member)
                    labels[name] = file.read(1000).decode(errors="replace").strip() if file else ""
                elif member.isfile():
                    files.append([name, member.offset_data, member.size])
            if os.path.getsize(path) < archive.offset + tarfile.BLOCKSIZE:
                raise tarfile.ReadError("it ends early")
    except (OSError, tarfile.TarError) as error:
        return {"error": str(error)}
    return {"files": files, "labels": labels}


if __name__ == "__main__":
    sys.stdout.write(json.dumps(read_headers(sys.argv[1])))
