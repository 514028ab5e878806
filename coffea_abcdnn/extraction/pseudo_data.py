"""Files of mixed events as input.

The mixes of one recipient are correlated, and share its event number. One of them for each recipient is a sample with
Poisson statistics, which any method can take for data.
"""

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import MIXED_SET, MIXED_SETS, Array
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.processor import BRANCHES

__all__ = ["one_mixed_set"]


def one_mixed_set(events: ak.Array, rows: Array, chunk: Chunk) -> tuple[Array, Array]:
    """Choose one mix of each recipient: the one that the sample's `mixed_set` names, or the first.

    Args:
        events: A whole chunk.
        rows: The positions of its selected events.
        chunk: Its description.

    Returns:
        A mask of the `rows` to keep, and the factor on each one's weight. Other files keep all, at their weight.
    """
    branches, wanted = events.attrs[BRANCHES], chunk.metadata.get("mixed_set")
    if MIXED_SET not in branches:
        if wanted is not None:
            raise InputError(f"`mixed_set` is for files of mixed events, and {chunk.file.url} has no {MIXED_SET}.")
        return np.ones(len(rows), bool), np.ones(len(rows), np.int8)
    numbers, counts = (np.asarray(branches[name])[rows] for name in (MIXED_SET, MIXED_SETS))
    if wanted and len(rows) and wanted >= counts.max():
        raise InputError(f"{chunk.file.url} has {counts.max()} mixed sets, numbered from 0: there is no set {wanted}.")
    return numbers == (wanted or 0) % counts, counts
