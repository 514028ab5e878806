"""Which untagged jets stand in for the tags that recipients lack.

Each untagged jet becomes a pseudo-tag with the same chance f. An event with n untagged jets that lacks m tags then
has the weight P(k ≥ m) = Σₖ C(n, k) fᵏ (1 − f)ⁿ⁻ᵏ, and takes one random choice of k ≥ m jets. f is fitted to the
numbers of jets and of tags in the sidebands' data.
"""

from dataclasses import dataclass, replace
from functools import partial

import awkward as ak
import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit
from scipy.stats import binom

from coffea_abcdnn.core.columns import IDENTITY, WEIGHT, Array, scramble
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres import Hemispheres
from coffea_abcdnn.hemispheres.matching import CATEGORIES, Matching
from coffea_abcdnn.hemispheres.sharded import Shard, Sharded
from coffea_abcdnn.methods.mixing.analysis import Analysis, Mapper
from coffea_abcdnn.methods.mixing.influence import subsample
from coffea_abcdnn.methods.mixing.samples import MixingSamples, Process
from coffea_abcdnn.methods.mixing.windows import SIDEBANDS, WINDOW

__all__ = ["PseudoTags", "with_pseudo_tags"]

TAGGED = "tagged"
"""A field of the jets that is kept equal to their tags, if they have it."""

_FITTED_EVENTS = 100_000
_LOGITS = (-7.0, 2.0)  # the range of ln f / (1 − f)
_FLOOR = 1e-6  # of a multiplicity's share, for those that no recipient can reach


@dataclass(frozen=True)
class PseudoTags:
    """The `chance` f, and the `least` number of tags that the data have."""

    chance: float
    least: int

    @classmethod
    def fit(cls, recipients: Hemispheres, data: Hemispheres) -> "PseudoTags":
        """Maximise Σ w ln p(jets, tags) over the `data`, where p is the share of the weighted `recipients`."""
        (given, weight), (wanted, counts) = _multiplicities(recipients), _multiplicities(data)
        least, same_jets = int(wanted[1].min()), wanted[0][:, None] == given[0]
        untagged, added = given[0] - given[1], wanted[1][:, None] - given[1]
        if not (given[0] >= least).any():
            raise InputError(f"The data have {least} tags or more, but no recipient has as many jets.")

        def cost(logit: float) -> float:
            total = binom.sf(least - given[1] - 1, untagged, expit(logit)) @ weight
            shares = (same_jets * binom.pmf(added, untagged, expit(logit))) @ weight / total
            return -float(counts @ np.log(shares.clip(min=0) + _FLOOR))

        best = minimize_scalar(cost, bounds=_LOGITS, method="bounded").x
        return cls(float(f"{expit(best):.4g}"), least)

    def applied(self, recipients: Hemispheres, matching: Matching) -> Hemispheres:
        """The `recipients` that have jets enough, with their pseudo-tags and weights, split anew for a `matching`."""
        recipients = recipients.take(np.flatnonzero(_counts(recipients)[0] >= self.least))
        events, tags, (n_jets, n_tags) = recipients.events(), recipients.tags(), _counts(recipients)
        enough = binom.sf(self.least - n_tags - 1, n_jets - n_tags, self.chance)
        draws = scramble(recipients.keys.owners[:, 0].astype(np.uint64) + np.uint64(1))
        added = binom.isf(enough * (draws / 2.0**64).clip(1e-12, 1 - 1e-12), n_jets - n_tags, self.chance)
        lots = scramble(draws.repeat(n_jets) + np.asarray(ak.flatten(ak.local_index(tags))).astype(np.uint64))
        places = ak.argsort(ak.argsort(ak.where(tags, 2.0, ak.unflatten(lots / 2.0**64, n_jets))))
        tags = tags | (places < np.maximum(added, self.least - n_tags))
        return Hemispheres.from_jets(
            ak.with_field(events["Jet"], tags, TAGGED) if TAGGED in events["Jet"].fields else events["Jet"],
            tags,
            ids={name: events[name] for name in IDENTITY},
            weight=np.asarray(events[WEIGHT]) * enough,
            carry=recipients.carried,
            matching=matching.name,
            variables=matching.variables,
        )


def with_pseudo_tags(
    samples: MixingSamples, analysis: Analysis, map: Mapper
) -> tuple[MixingSamples, PseudoTags | None]:
    """Complete the recipients' tags, if all of them have fewer than the data.

    Args:
        samples: The samples.
        analysis: What tells the data's sidebands.
        map: Runs the tasks.

    Returns:
        The samples, with the processes among the recipients treated alike, and the model if one was needed.
    """
    if samples.recipients is None:
        return samples, None
    recipients, data = (subsample(each, _FITTED_EVENTS, map) for each in (samples.recipients, samples.data))
    if _counts(recipients)[1].max() >= _counts(data)[1].min():
        return samples, None
    rows, table = analysis.tabulate(data)
    if not len(rows := rows[table[WINDOW] == SIDEBANDS]):
        raise InputError("No data lie outside the signal region. Check its limits against the processor's columns.")
    model = PseudoTags.fit(recipients, data.take(rows))

    def tagged(sample: Sharded) -> Sharded:
        return Sharded(tuple(map(partial(_tagged, model, analysis.matching), sample.shards, None)))

    def processes(given: dict[str, Process]) -> dict[str, Process]:
        return {
            k: replace(v, in_recipients=v.in_recipients and v.in_recipients.mapped(tagged)) for k, v in given.items()
        }

    signals, backgrounds = processes(dict(samples.signals)), processes(dict(samples.backgrounds))
    return replace(samples, recipients=tagged(samples.recipients), signals=signals, backgrounds=backgrounds), model


def _tagged(model: PseudoTags, matching: Matching, shard: Shard) -> Shard:
    events = model.applied(shard.load(), matching)
    return Shard.keep(events, f"{shard.source}-tagged" if isinstance(shard.source, str) else None)


def _counts(events: Hemispheres) -> Array:
    """The numbers of jets and of tags, as (2, events)."""
    return np.asarray(
        np.reshape(np.divmod(events.keys.categories.astype(np.int64), CATEGORIES), (2, -1, 2)).sum(axis=2)
    )


def _multiplicities(events: Hemispheres) -> tuple[Array, Array]:
    """The distinct pairs of `_counts`, and the sum of weights of each."""
    pairs, index = np.unique(_counts(events), axis=1, return_inverse=True)
    return pairs, np.bincount(index.ravel(), events.weight)
