"""Read and write the file that names each row's fastest peer, which spares a run the search.

An entry has a `peer`. With `dtype`, `mode` and `tol` too it is a whole setting, and without them
that peer's settings are searched. A row with no entry searches all its peers.
"""

import json

from benchmarks.speed import peers
from benchmarks.speed.worker import Setting


def load(path):
    """Return each row's `Setting`, or its `Peer` where the file has no setting."""

    def winner(peer, **setting):
        if peer not in peers.NAMED:
            raise ValueError(f"no peer is named {peer}; choose from {'; '.join(peers.NAMED)}")
        return Setting(peers.NAMED[peer], **setting) if setting else peers.NAMED[peer]

    return {row: winner(**entry) for row, entry in json.loads(path.read_text()).items()}


def save(path, row, setting):
    """Replace one row's entry, and keep the others."""
    entries = json.loads(path.read_text()) if path.exists() else {}
    entries[row] = setting._asdict() | {"peer": str(setting.peer)}
    lines = (f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
