"""Each event's weight, and the factor that scales a dataset to the data's luminosity."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import awkward as ak
import numpy as np

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.core.columns import WEIGHT, Array, Columns, Floats, is_weight, varied_weight
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.extraction.chunks import Chunk
from coffea_abcdnn.extraction.datasets import Dataset
from coffea_abcdnn.extraction.files import FINAL_WEIGHTS, GENERATOR_WEIGHTS, SKIM_FACTOR
from coffea_abcdnn.extraction.processor import BRANCHES, flat

__all__ = ["LEAST_NEGATIVE", "WeightSums", "data_fraction", "event_weights", "normalisation"]

_USUAL, _NEAR = 1.25, 1.67  # A product of scale factors is usually, and nearly always, this near to 1 on average;
_FAR = 5.0  # and even with a K-factor or an efficiency, nearer than this.
_AGREEMENT = 0.1  # between two accounts of Σw
LEAST_NEGATIVE = 5  # So many negative weights that all turn positive have lost their sign.


@dataclass(frozen=True)
class WeightSums:
    """What one chunk of simulation tells of its normalisation.

    Args:
        generated: Σw of the generator weights of all its events, before a skim if the events record that.
        selected: The number of selected events.
        generator_size: Their Σ|w|, for the generator's weights.
        returned_size: The same for the processor's, or None if it returns none.
        negative: How many of them have a negative generator weight.
        still_negative: How many of those have a negative weight in the end.
    """

    generated: float
    selected: int
    generator_size: float
    returned_size: float | None
    negative: int
    still_negative: int


def event_weights(
    returned: Mapping[str, Array], rows: Array, events: ak.Array, chunk: Chunk
) -> tuple[Columns, WeightSums | None]:
    """Complete the weights of a chunk's selected events.

    Args:
        returned: The processor's columns for them, with any `weight` and `varied_weight`.
        rows: Their positions in `events`.
        events: The whole chunk, as `read_chunk` gives it.
        chunk: Its description.

    Returns:
        `weight`, which is the processor's or else the generator's, and for simulation its variations. Then the sums
        for `normalisation`, which recorded events do not have: they would count the blind ones.
    """
    branches = events.attrs[BRANCHES]
    generated = _file_weights(branches, chunk.file.weight) if chunk.file.weight else np.ones(len(events))
    weight = returned[WEIGHT].astype(np.float64) if WEIGHT in returned else generated[rows]
    if not (chunk.metadata["isMC"] or chunk.has_xsec):
        return {WEIGHT: weight}, None
    varied = {name: values for name, values in returned.items() if is_weight(name) and name != WEIGHT}
    for variation, column in chunk.weight_columns.items():
        if varied_weight(variation) not in varied:
            if WEIGHT in returned or column not in branches:
                origin = "The processor returns" if WEIGHT in returned else "There is"
                raise InputError(f"{origin} no column {column!r} for {variation} in {chunk.file.url}.")
            varied[varied_weight(variation)] = _file_weights(branches, column)[rows]
    if chunk.dataset[2] or chunk.metadata["shift"] or chunk.metadata["role"] == "data":
        varied = {}
    factor = _file_weights(branches, SKIM_FACTOR) if SKIM_FACTOR in branches else 1.0
    negative = generated[rows] < 0
    sums = WeightSums(
        _finite_sum(generated * factor),
        len(rows),
        _finite_sum(abs(generated[rows])),
        _finite_sum(abs(weight)) if WEIGHT in returned else None,
        int(negative.sum()),
        int((weight[negative] <= 0).sum()),
    )
    return {WEIGHT: weight, **{name: values.astype(np.float32) for name, values in varied.items()}}, sums


def normalisation(
    dataset: Dataset,
    sums: Sequence[tuple[str, WeightSums | None]],
    datasets: Sequence[Dataset],
    config: AnalysisSettings,
) -> float:
    """The factor on a dataset's weights: scale × xsec × luminosity / Σw, or its scale alone.

    Args:
        dataset: The dataset.
        sums: The URL and the `WeightSums` of each of its chunks.
        datasets: All of the run's, after the data have been read. Simulation follows the share that could be read.
        config: The settings.

    Raises:
        InputError: If the size of the dataset, or Σw, cannot be known.
    """
    known = [(url, each) for url, each in sums if each is not None]
    _check_returned_weights(dataset, [each for _, each in known], _needs_size(dataset, datasets), config)
    factor = dataset.settings.scale * (data_fraction(datasets, dataset.era) if dataset.simulated else 1.0)
    if dataset.xsec is None:
        return factor / dataset.fraction_read if dataset.simulated else factor
    if not (total := _weight_sum(dataset, known)) > 0:
        raise InputError(f"The generator weights of {dataset.name!r} sum to {total:g}: they cannot be normalised.")
    luminosity = config.eras[dataset.era] if dataset.era else config.total_luminosity
    assert luminosity is not None
    # The last digits of the sum depend on where chunks end, and results must not.
    return factor * dataset.xsec * luminosity / float(f"{total:.9g}")


def data_fraction(datasets: Sequence[Dataset], era: str | None = None) -> float:
    """The share of the data that could be read, in one era or in all."""
    data = [dataset for dataset in datasets if dataset.role == "data" and era in (None, dataset.era)]
    sizes = [sum(file.wanted for file in each.files) * len(each.listed) / len(each.files) for each in data]
    # Rounded, since with the skipped files' sizes its digits would give the number of blind events.
    return round(float(np.average([each.fraction_read for each in data], weights=sizes)), 3)


def _file_weights(branches: Mapping[str, ak.Array], name: str) -> Floats:
    """Of a list of weights, as PHYSLITE and Delphes have, the first is the nominal one."""
    values = branches[name]
    values = ak.firsts(values) if values.ndim == 2 else values
    return np.asarray(np.ma.filled(flat(values, name).astype(np.float64), np.nan))


def _finite_sum(values: Floats) -> float:
    return float(values[np.isfinite(values)].sum())


def _needs_size(dataset: Dataset, datasets: Sequence[Dataset]) -> bool:
    """Whether its size matters and is not given. That of the only simulation cancels."""
    if dataset.xsec or dataset.settings.has_scale or not dataset.simulated:
        return False
    alike = [each for each in datasets if (each.role, each.settings.shift) == (dataset.role, dataset.settings.shift)]
    return dataset.role != "simulation" or len(alike) > 1


def _check_returned_weights(
    dataset: Dataset, sums: Sequence[WeightSums], needs_size: bool, config: AnalysisSettings
) -> None:
    """Refuse weights that lack the generator's where Σw has it, or that have no scale where nothing else gives one."""
    column = next(file.weight for file in dataset.files if file.wanted)
    sizes = [each.returned_size for each in sums if each.returned_size is not None]
    count, generator = sum(each.selected for each in sums), math.fsum(each.generator_size for each in sums)
    returned = math.fsum(sizes) if sizes else generator
    ratio = _distance(returned, generator)
    if sum(each.negative for each in sums) >= LEAST_NEGATIVE and not any(each.still_negative for each in sums):
        raise InputError(
            f"The processor's {WEIGHT!r} is the whole event weight, but it is positive wherever {column} is negative "
            f"in {dataset.name!r}. Multiply it by {column}."
        )
    # The processor's weights are nearer to 1 than to the generator's, and further from those than scale factors go.
    only_factors = ratio > _USUAL and _distance(generator, count) > 1.2 and _distance(returned, count) < ratio
    if needs_size and (ratio < _FAR or (only_factors and _distance(returned, count) < _NEAR)):
        by_luminosity = dataset.known.is_mc or config.total_luminosity
        is_final = column in FINAL_WEIGHTS and not dataset.known.is_mc if column else ratio != 1
        if column in GENERATOR_WEIGHTS or (by_luminosity and not is_final):
            raise InputError(
                f"The {dataset.role} {dataset.name!r} has {'bare generator' if column else 'no'} weights. "
                "Give its `xsec`, or a `scale` (1, if its weights are final)."
            )
    stated = dataset.settings.sum_of_weights
    # A stated sum that is smaller than the generator's is one of the processor's own weights.
    if stated and stated < 0.9 * math.fsum(each.generated for each in sums):
        return
    if dataset.xsec and (only_factors or (not stated and ratio > (_FAR if column else _NEAR))):
        raise InputError(
            f"In {dataset.name!r} the processor's {WEIGHT!r} averages {returned / count:.3g}, but `xsec` is divided by "
            f"the sum of {column or 'ones'}, which averages {generator / count:.3g}. Multiply it by the generator "
            "weight alone, and name that column in the sample's `weight`; or give the sample's `sum_of_weights`."
        )


def _distance(first: float, second: float) -> float:
    """The larger over the smaller, or 1 if there is nothing to compare."""
    return max(first / second, second / first) if first and second else 1.0


def _weight_sum(dataset: Dataset, sums: Sequence[tuple[str, WeightSums]]) -> float:
    """Σw before any skim or selection, for the entries that were read."""
    files, known = dataset.read_files, dataset.known
    share = dataset.fraction_read * sum(file.wanted for file in dataset.files) / sum(f.entries for f in dataset.files)
    if dataset.settings.sum_of_weights:
        return dataset.settings.sum_of_weights * share
    column = next(file.weight for file in dataset.files if file.wanted)
    advice = "Give the sample's `sum_of_weights`, or a `scale` in place of `xsec`."
    recorded = {
        file.url: file.recorded_sum * (file.wanted / file.entries if file.entries else 1)
        for file in files
        if file.recorded_sum and column in file.recorded_for
    }
    skim = known.is_skim or any(file.skimmed for file in files)
    if skim and column != "genWeight" and not recorded and not (column is None and known.sum_genweights):
        raise InputError(f"{dataset.name!r} is a skim, so the sum of {column or 'ones'} before it is unknown. {advice}")
    total = math.fsum([*recorded.values(), *(each.generated for url, each in sums if url not in recorded)])
    complete = all(file.url in recorded or file.rescaled or not file.entries for file in files)
    if known.sum_genweights is None or column not in ("genWeight", None):
        if skim and not complete:
            raise InputError(
                f"{dataset.name!r} is a skim with no `sum_genweights` in its fileset, and not all its files record "
                f"their own. {advice}"
            )
        return total
    stated = known.sum_genweights * share
    if complete and recorded and not known.is_skim:
        return total
    if complete and abs(total - stated) > _AGREEMENT * abs(stated):
        raise InputError(
            f"The fileset says that the weights of {dataset.name!r} sum to {stated:.6g}, but its files say "
            f"{total:.6g}. Are some missing? {advice}"
        )
    return stated
