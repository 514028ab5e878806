"""The samples that mixing starts from, and the simulated ones as tables."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from coffea_abcdnn.core.columns import Columns, concatenate, take
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.variations import Variations
from coffea_abcdnn.hemispheres.sharded import Sharded
from coffea_abcdnn.methods.mixing import classifier
from coffea_abcdnn.methods.mixing.analysis import Analysis, Mapper, by_hash
from coffea_abcdnn.methods.mixing.influence import influence
from coffea_abcdnn.methods.mixing.scheme import Scheme
from coffea_abcdnn.methods.mixing.windows import SIDEBANDS, WINDOW

__all__ = ["MixingSamples", "Process", "Simulated", "in_windows", "tabulated"]

Join = Callable[[Mapping[Any, Columns]], tuple[Columns, Variations]]


def _added(tables: Mapping[Any, Columns]) -> tuple[Columns, Variations]:
    return concatenate(tables.values()), Variations()


@dataclass(frozen=True)
class Simulated:
    """One process within one recorded sample.

    Args:
        nominal: Its datasets, by any key.
        shifted: Their copies with a systematic shift.
        join: From a table for each of those keys to the whole process, and its variations.
    """

    nominal: Mapping[Hashable, Sharded]
    shifted: Mapping[Hashable, Sharded] = field(default_factory=dict)
    join: Join = _added

    def each(self, tabulate: Callable[[Sharded], Columns], *, shifts: bool = True) -> dict[Hashable, Columns]:
        """The table that `tabulate` makes of each dataset, with or without the `shifts`."""
        return {key: tabulate(sample) for key, sample in {**self.nominal, **(self.shifted if shifts else {})}.items()}

    def mapped(self, change: Callable[[Sharded], Sharded]) -> "Simulated":
        """With a `change` applied to each dataset and each shifted copy."""
        nominal, shifted = ({key: change(each) for key, each in own.items()} for own in (self.nominal, self.shifted))
        return replace(self, nominal=nominal, shifted=shifted)

    def unseen(self) -> "Simulated":
        """The half that a classifier was not trained on, with the weight of the whole."""
        halves = self.mapped(lambda each: Sharded.of(classifier.half(each, seen=False)))
        whole, kept = (sum(each.weight for each in own.nominal.values()) for own in (self, halves))
        if not kept > 0:
            raise InputError("The signal has too few events to train a classifier on half of them.")
        return halves.mapped(lambda each: Sharded((replace(each.shards[0], scale=whole / kept),)))


@dataclass(frozen=True)
class Process:
    """A simulated process.

    Args:
        in_data: As it appears in the data.
        in_recipients: As it appears among other recipients, if that is known.
        uncertainty: For a background, the relative uncertainty of its normalisation.
    """

    in_data: Simulated
    in_recipients: Simulated | None = None
    uncertainty: float = 0.0

    def influences(
        self, scheme: Scheme, analysis: Analysis, most: int, map: Mapper, *, shifts: bool
    ) -> list[dict[Hashable, Columns] | None]:
        """The `influence` of each dataset of its two parts, or None for a part that takes no part in the mixing.

        Args:
            scheme: How the recorded events are mixed.
            analysis: What is done with each event.
            most: How many events of each dataset to use.
            map: Runs the tasks.
            shifts: Whether to mix the shifted copies too.
        """
        others_donate = not (scheme.data_donate or scheme.library is None)
        uses = ((scheme.data_receive, scheme.data_donate), (not scheme.data_receive, others_donate))
        found = []
        for part, (receives, donates) in zip((self.in_data, self.in_recipients), uses, strict=True):
            mix = partial(influence, scheme=scheme, analysis=analysis, most=most, map=map)
            work = partial(mix, receives=receives, donates=donates)
            found.append(part.each(work, shifts=shifts) if part and (receives or donates) else None)
        return found


@dataclass(frozen=True)
class MixingSamples:
    """All the samples of a run.

    Args:
        data: The data, whose signal windows are blind.
        recipients: Other events to make the prediction from, such as data with three tags.
        validation: By name, samples that are mixed with themselves and are not blind.
        signals: By hypothesis.
        backgrounds: The well-known ones, which are subtracted.
        simulations: By name, simulations of the predicted process, to draw beside the prediction.
        pseudo_data: Events that stand in for the data, with all mixes of each recipient.
    """

    data: Sharded
    recipients: Sharded | None = None
    validation: Mapping[str, Sharded] = field(default_factory=dict)
    signals: Mapping[str, Process] = field(default_factory=dict)
    backgrounds: Mapping[str, Process] = field(default_factory=dict)
    simulations: Mapping[str, Sharded] = field(default_factory=dict)
    pseudo_data: Sharded | None = None

    def others(self) -> dict[str, Sharded]:
        """Every sample but the data, by name. The recipients and the pseudo-data go by their role."""
        found = {name: each for name in ("recipients", "pseudo_data") if (each := getattr(self, name))}
        for name, process in {**self.signals, **self.backgrounds}.items():
            parts = filter(None, (process.in_data, process.in_recipients))
            found[name] = Sharded.joined(each for part in parts for each in part.nominal.values())
        return found | {**self.validation, **self.simulations}


def tabulated(sample: Sharded, analysis: Analysis, map: Mapper, *, sidebands: bool = True) -> Columns:
    """A `sample`'s selected events. With the `sidebands`, they have the jets' kinematics too."""
    return by_hash(list(map(partial(_tabulated, analysis, sidebands), list(sample.batches()), None)))


def in_windows(table: Columns) -> Columns:
    """The rows of `table` that lie in a signal window."""
    return take(table, table[WINDOW] != SIDEBANDS)


def _tabulated(analysis: Analysis, sidebands: bool, batch: Sharded) -> Columns:
    table = analysis.tabulate(batch.load(), jets=sidebands)[1]
    return table if sidebands else in_windows(table)
