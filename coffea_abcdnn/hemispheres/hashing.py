"""Numbers drawn from an event itself, so that they depend on neither chunks nor the order of files."""

from collections.abc import Iterable

import numpy as np

from coffea_abcdnn.core.columns import Array, scramble
from coffea_abcdnn.hemispheres.compiled import compiled

__all__ = ["draw", "owners"]


def owners(offsets: Array, pt: Array, eta: Array, thrust: Array, ids: Iterable[Array] | None) -> Array:
    """(events, 2) uint32: a hash of the event numbers, if any, and one of the jets.

    That of the jets does not change when the event is turned about the beam or flipped along it.
    """
    pt_bits, eta_bits, thrust_bits = (np.abs(each).astype(np.float32).view(np.uint32) for each in (pt, eta, thrust))
    pairs = _content(offsets, pt_bits, eta_bits, thrust_bits >> 15).view(np.uint32).reshape(-1, 2)
    if ids is not None:
        pairs[:, 0] = _identity(np.stack([each.astype(np.uint64) for each in ids], axis=1))
    return pairs


_scramble = compiled(scramble)


@compiled
def _content(offsets: Array, pt: Array, eta: Array, thrust: Array) -> Array:
    hashes = np.empty(len(thrust), np.uint64)
    for event in range(len(thrust)):
        total = np.uint64(thrust[event])
        for jet in range(offsets[event], offsets[event + 1]):
            total += _scramble((np.uint64(pt[jet]) << np.uint64(32)) | np.uint64(eta[jet]))
        hashes[event] = _scramble(total)
    return hashes


@compiled
def _identity(ids: Array) -> Array:
    hashes = np.zeros(len(ids), np.uint64)
    for event in range(len(ids)):
        for number in ids[event]:
            hashes[event] = _scramble(hashes[event] ^ number)
    return hashes


@compiled
def draw(keys: Array, choices: int, chance: float, seed: int) -> Array:
    """Keep each of `choices` things of each uint64 key with this chance. Returns key × choices + thing."""
    salt, limit = _scramble(np.uint64(seed)), np.uint64(min(chance, 1.0) * 2.0**53)
    kept = []
    for row in range(len(keys)):
        start = _scramble(keys[row] ^ salt)
        for thing in range(choices):
            if _scramble(start + np.uint64(thing)) >> np.uint64(11) < limit:
                kept.append(row * choices + thing)
    return np.array(kept, np.int64)
