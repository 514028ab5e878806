"""Files of mixed events as input.

The mixes of one recipient are correlated, and share its event number. One of them for each recipient is a sample with
Poisson statistics, which any method can take for data. A sample with `role: pseudo_data` keeps them all.
"""

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import MIXED_SET, MIXED_SETS, Array, Columns
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.processor import BRANCHES

__all__ = ["chosen_mixes"]


def chosen_mixes(events: ak.Array, rows: Array, chunk: Chunk) -> tuple[Array, Array, Columns]:
    """Choose one mix of each recipient: the one that the sample's `mixed_set` names, or the first.

    Args:
        events: A whole chunk.
        rows: The positions of its selected events.
        chunk: Its description.

    Returns:
        A mask of the `rows` to keep, and the factor on each kept one's weight. Other files keep all, at their weight.
        So do pseudo-data without a `mixed_set`. Last come the pseudo-data's further columns for the kept rows:
        `MIXED_SET`, and `MIXED_SETS`, which is 0 for events that are not mixed.
    """
    branches, wanted = events.attrs[BRANCHES], chunk.metadata.get("mixed_set")
    is_pseudo_data, kept = chunk.metadata["role"] == "pseudo_data", np.ones(len(rows), bool)
    numbers, counts, factors = np.zeros(len(rows)), np.zeros(len(rows)), np.ones(len(rows), np.int8)
    if MIXED_SET in branches:
        numbers, counts = (np.asarray(branches[name])[rows] for name in (MIXED_SET, MIXED_SETS))
        if wanted and len(rows) and wanted >= (most := counts.max()):
            raise InputError(f"{chunk.file.url} has {most} mixed sets, numbered from 0: there is no set {wanted}.")
        if wanted is not None or not is_pseudo_data:
            kept = numbers == (wanted or 0) % counts
            numbers, counts, factors = np.zeros(kept.sum()), np.ones(kept.sum()), counts[kept]
    elif wanted is not None:
        raise InputError(f"`mixed_set` is for files of mixed events, and {chunk.file.url} has no {MIXED_SET}.")
    columns = {MIXED_SET: numbers.astype(np.int32), MIXED_SETS: counts.astype(np.int32)}
    return kept, factors, columns if is_pseudo_data else {}
