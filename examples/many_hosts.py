"""Fit one logistic regression to rows that are spread over the devices of many hosts.

Run it alone, or on every host of a TPU pod or GPU cluster, each with its own index:

    python many_hosts.py --coordinator ADDRESS_OF_HOST_0:1234 --processes 4 --index 0

To try two processes on one machine, use 127.0.0.1 as the address, with JAX_PLATFORMS=cpu.
"""

import argparse

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jaxdisc as jd

ROWS, FEATURES = 8192, 16


def load(start, stop):
    """Stand in for reading some rows of a file. A row is the same whichever host reads it."""
    rows = [np.random.default_rng(i).normal(size=FEATURES + 1) for i in range(start, stop)]
    x, noise = np.float32(rows)[:, :-1], np.float32(rows)[:, -1]
    return x, x @ np.linspace(-1, 1, FEATURES) + noise > 0.5


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--coordinator", help="address and port at which process 0 listens")
    parser.add_argument("--processes", type=int, default=1, help="how many processes take part")
    parser.add_argument("--index", type=int, default=0, help="which of them this is, from 0")
    options = parser.parse_args()
    if options.coordinator:
        jax.distributed.initialize(
            options.coordinator,
            options.processes,
            options.index,
            coordinator_bind_address=options.coordinator,
            cluster_detection_method="deactivate",
        )

    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    by_rows = NamedSharding(mesh, PartitionSpec("rows"))
    share, index = ROWS // jax.process_count(), jax.process_index()
    mine = load(index * share, (index + 1) * share)
    x, y = (jax.make_array_from_process_local_data(by_rows, part) for part in mine)

    result = jd.solve(x, y, C=1.0)  # every process makes the same call, and gets the same plane
    print(f"process {index} holds {share} of {len(x)} rows")
    print(f"{jd.Status(result.status).name}, objective {result.objective:.3f}")
    print(f"accuracy {jd.accuracy(result.plane, x, y):.3f}")


if __name__ == "__main__":
    main()
