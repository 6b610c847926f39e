"""Array type aliases, and the seeding of random generators."""

from zlib import crc32

import numpy as np
from numpy.random import Generator, default_rng  # `np.random` would be imported on first use, in a tick
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Integers = NDArray[np.int64]
type Indices = NDArray[np.intp]
type Booleans = NDArray[np.bool_]


def create_rng(seed: int, name: str, purpose: str) -> Generator:
    """Return an independent generator for each (`seed`, `name`, `purpose`).

    Adding or reordering channels therefore leaves the random numbers of the other channels unchanged.
    """
    return default_rng([seed, crc32(name.encode()), crc32(purpose.encode())])
