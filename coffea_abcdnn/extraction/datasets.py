"""From the config's samples to datasets: checked files with one role, era and normalisation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from coffea_abcdnn.config.analysis import AnalysisSettings
from coffea_abcdnn.config.reading import explain
from coffea_abcdnn.config.samples import SIMULATED, Role, Sample
from coffea_abcdnn.config.systematics import Systematic
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.nuisance import SIDES
from coffea_abcdnn.extraction.consistency import check_cross_sections, check_eras, check_files
from coffea_abcdnn.extraction.files import FINAL_WEIGHTS, GENERATOR_WEIGHTS, InputFile, Request, UnreadableFile, inspect
from coffea_abcdnn.extraction.listing import ListedFile, listed_datasets
from coffea_abcdnn.extraction.pool import Pool
from coffea_abcdnn.extraction.scans import check_one_mass, scan_datasets, scan_point, with_distinct_scans

__all__ = ["Dataset", "FilesetMetadata", "file_ranks", "find_datasets", "list_datasets", "requests", "shifted_datasets"]

_FIRST_RANKS = {"simulation": 1_000_000, "background": 2_000_000, "signal": 3_000_000, "pseudo_data": 4_000_000}


class FilesetMetadata(BaseModel):
    """What this package uses of a fileset's metadata. PocketCoffea writes them all as strings."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    is_mc: bool | None = Field(None, alias="isMC")
    is_skim: bool | None = Field(None, alias="isSkim")
    xsec: float | None = Field(None, allow_inf_nan=False)
    sum_genweights: float | None = Field(None, allow_inf_nan=False)
    year: str | None = None
    sample: str | None = None
    part: str | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _as_text(cls, given: Any) -> Any:
        text = given if isinstance(given, bool | int | float) else str(given).strip()
        return None if text in ("", "None", "null") else text


@dataclass(frozen=True)
class Dataset:
    """Files with one normalisation: a sample, one entry of its fileset, or one point of its scan.

    Args:
        sample: The sample's name.
        name: Its own name.
        process: The name that it has in a fit, with the datasets that it is added to.
        role: The sample's role.
        settings: The sample's settings.
        known: What its fileset says.
        era: Its era, or None if there are none or all share it.
        xsec: Its cross-section in pb, if it is scaled to one.
        metadata: Its `events.metadata`.
        listed: Every file that was asked for.
        files: Those that could be opened.
        systematics: The config's systematics that act on it.
        variation: As "jesUp" where this is a further pass over a dataset, for a systematic with `shift`.
        skipped: The reason for each file left out, by its URL. It grows if a file fails later.
    """

    sample: str
    name: str
    process: str
    role: Role
    settings: Sample
    known: FilesetMetadata
    era: str | None
    xsec: float | None
    metadata: Mapping[str, Any]
    listed: Sequence[ListedFile]
    files: tuple[InputFile, ...] = ()
    systematics: Mapping[str, Systematic] = field(default_factory=dict)
    variation: str | None = None
    skipped: dict[str, str] = field(default_factory=dict)

    @property
    def key(self) -> tuple[str, str, str | None]:
        """What tells it from the run's other datasets."""
        return self.sample, self.name, self.variation

    @property
    def simulated(self) -> bool:
        return self.role in SIMULATED or self.settings.part_of is not None

    @property
    def read_files(self) -> list[InputFile]:
        return [file for file in self.files if file.url not in self.skipped]

    @property
    def fraction_read(self) -> float:
        """Of the entries that were asked for. A file that did not open is taken to be of average size."""
        listed = sum(file.wanted for file in self.files) * len(self.listed) / max(len(self.files), 1)
        return sum(file.wanted for file in self.read_files) / listed if listed else 1.0

    def shifted(self, variation: str) -> "Dataset":
        """The same files, for a pass in which the processor applies a shift."""
        return replace(self, variation=variation, metadata={**self.metadata, "shift": variation}, systematics={})

    def skip(self, url: str, error: UnreadableFile, *, allowed: bool) -> None:
        if not allowed:
            raise UnreadableFile(f"{error} To go on without such files, set execution.skip_bad_files.") from error
        self.skipped[url] = str(error)
        if self.skipped.keys() >= {file.url for file in self.listed}:
            raise InputError(f"No file of {self.name!r} can be read. {error}")


def list_datasets(config: AnalysisSettings) -> list[Dataset]:
    """Expand globs and filesets. No file is opened."""
    datasets = with_distinct_scans([dataset for name in config.samples for dataset in _listed(name, config)])
    if not any(dataset.role == "data" for dataset in datasets):
        raise InputError("No sample has `role: data`.")
    check_eras(datasets, config)
    check_cross_sections(datasets, config)
    return _with_systematics(datasets, config)


def find_datasets(config: AnalysisSettings, pool: Pool) -> list[Dataset]:
    """List the datasets, and open each file once."""
    datasets = list_datasets(config)
    columns = (*config.features, *config.regions, *config.categories) if config.processor is None else None
    asked = [request for dataset in datasets for request in requests(dataset, columns)]
    found, opened = iter(list(pool.map(inspect, asked, "Opening files"))), []
    for dataset in datasets:
        results = list(zip(dataset.listed, found, strict=False))
        for listed, result in results:
            if isinstance(result, UnreadableFile):
                dataset.skip(listed.url, result, allowed=config.execution.skip_bad_files)
        opened.append(replace(dataset, files=tuple(file for _, file in results if isinstance(file, InputFile))))
    check_files(opened)
    return opened


def shifted_datasets(datasets: Sequence[Dataset]) -> list[Dataset]:
    """A further pass over a dataset for each side of each of its systematics with `shift`."""
    return [
        dataset.shifted(name + side)
        for dataset in datasets
        for name, systematic in dataset.systematics.items()
        for side in (SIDES if systematic.shift else ())
    ]


def file_ranks(datasets: Sequence[Dataset]) -> dict[tuple[str, str], dict[tuple[str, str | None], int]]:
    """By sample and dataset, the rank of each listed URL and tree.

    Files are ranked within a role, from its own first rank, so that a new signal leaves the data as they are.
    """
    groups: dict[tuple[int, str | None], list[Dataset]] = {}
    for dataset in datasets:
        groups.setdefault((_FIRST_RANKS.get(dataset.role, 0), dataset.settings.shift), []).append(dataset)
    ranks: dict[tuple[str, str], dict[tuple[str, str | None], int]] = {}
    for (first, _), group in groups.items():
        files = sorted({(file.url, file.tree or "") for dataset in group for file in dataset.listed})
        places = {(url, tree or None): rank for rank, (url, tree) in enumerate(files, first)}
        ranks |= {each.key[:2]: {(f.url, f.tree): places[f.url, f.tree] for f in each.listed} for each in group}
    return ranks


def requests(dataset: Dataset, columns: tuple[str, ...] | None) -> list[Request]:
    """How to read each file of a dataset, which must have these `columns`, if any are given."""
    sample, schema = dataset.settings, dataset.settings.schema_name
    usual = (*GENERATOR_WEIGHTS, *FINAL_WEIGHTS) if dataset.simulated or dataset.xsec else FINAL_WEIGHTS
    name = schema.__name__ if isinstance(schema, type) else schema
    return [Request(file, name, sample.weight, usual, sample.event_numbers, columns) for file in dataset.listed]


def _listed(name: str, config: AnalysisSettings) -> Iterator[Dataset]:
    sample = config.samples[name]
    entries = listed_datasets(name, sample, config.folder)
    if sample.scan and sample.fileset is None:
        entries = scan_datasets(entries[name][0])
    elif sample.role == "signal" and not (sample.scan or sample.hypothesis):
        check_one_mass(name, entries)
    try:
        known = {key: FilesetMetadata.model_validate(metadata) for key, (_, metadata) in entries.items()}
    except ValidationError as error:
        raise explain(error, f"The fileset of {name!r}") from None
    role = _role(name, sample, known)
    for key, (files, given) in entries.items():
        is_mc = bool((known[key].is_mc or role in SIMULATED or sample.part_of) and known[key].is_mc is not False)
        xsec = sample.xsec or (known[key].xsec if is_mc else None)
        era = sample.era or (known[key].year if config.eras else None)
        metadata = {**({"era": era, "year": era} if era else {}), **given}
        metadata |= {"isMC": is_mc, "role": role, "shift": sample.shift, "dataset": key, "sample": name}
        metadata |= {} if sample.mixed_set is None else {"mixed_set": sample.mixed_set}
        process = scan_point(key, era or known[key].year) if sample.scan else sample.hypothesis or name
        if sample.part_of:
            process = getattr(config.samples.get(sample.part_of), "hypothesis", None) or sample.part_of
        yield Dataset(name, key, process, role, sample, known[key], era, xsec, metadata, files)


def _role(name: str, sample: Sample, known: Mapping[str, FilesetMetadata]) -> Role:
    kinds = {metadata.is_mc for metadata in known.values()}
    role = sample.role_as(name) or ("data" if kinds == {False} else None)
    if {True, False} <= kinds or (False in kinds and role in SIMULATED):
        raise InputError(f"The fileset of {name!r} mixes data and simulation in one role. Choose with `datasets`.")
    if role is None:
        raise InputError(f"Sample {name!r} needs a `role`: data, simulation, background or signal.")
    with_xsec = {metadata.xsec is not None for metadata in known.values()}
    if (True in kinds or role in SIMULATED) and len(with_xsec) > 1:
        missing = next(key for key, metadata in known.items() if metadata.xsec is None)
        raise InputError(f"{missing!r} has no xsec in the fileset of {name!r}, but the others have.")
    if sample.sum_of_weights and len(known) > 1:
        raise InputError(f"Sample {name!r} has one `sum_of_weights` for several datasets.")
    return role


def _with_systematics(datasets: Sequence[Dataset], config: AnalysisSettings) -> list[Dataset]:
    def names(dataset: Dataset) -> tuple[str, ...]:
        varied = dataset.simulated and not dataset.settings.shift
        return (
            (dataset.sample, dataset.name, dataset.process, dataset.settings.part_of or dataset.sample)
            if varied
            else ()
        )

    known = [name for dataset in datasets for name in names(dataset)]
    for name, systematic in config.systematics.items():
        systematic.check_samples(name, known)
    return [
        replace(each, systematics={key: s for key, s in config.systematics.items() if s.acts_on(*names(each))})
        for each in datasets
    ]
