"""Learn a plane from a file and measure its margin, with one batch of rows in memory at a time."""

import tempfile
from pathlib import Path

import numpy as np
import optax

import jaxdisc as jd

ROWS, FEATURES, BATCH = 100_000, 20, 1024


def write(path):
    """Write rows whose classes are a margin of 0.5 apart. The label is the last column."""
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for start in range(0, ROWS, BATCH):
            x = rng.normal(size=(min(BATCH, ROWS - start), FEATURES))
            y = np.sign(x.sum(axis=1, keepdims=True))
            np.float32(np.c_[x + 0.5 * y / np.sqrt(FEATURES), y]).tofile(file)


def batches(path):
    """Yield x, y and a mask. The last batch is padded, so that one program serves all."""
    table = np.memmap(path, np.float32, mode="r", shape=(ROWS, FEATURES + 1))
    for start in range(0, ROWS, BATCH):
        rows = table[start : start + BATCH]
        full = np.pad(rows, [(0, BATCH - len(rows)), (0, 0)])
        yield full[:, :-1], full[:, -1], np.arange(BATCH) < len(rows)


with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "rows.bin"
    write(path)

    search = jd.search(optax.adam(0.05))
    state = search.init((np.zeros(FEATURES), 0.0))
    for _ in range(2):
        for x, y, real in batches(path):
            state, _ = search.step(state, x, y, where=real)

    # The margin of all rows is the least of the batches' margins.
    margin = min(float(jd.margin(state.plane, x, y, where=real)) for x, y, real in batches(path))
    print(f"margin {margin:.3f} over {ROWS} rows, read {BATCH} at a time")
