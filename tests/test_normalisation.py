"""A sample's size is right, or the run is refused. Every sample here has 100 pb, at 1/pb."""

import awkward as ak
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import uproot
from coffea.analysis_tools import Weights
from flat_files import config_for, rows, toy_table, write

from coffea_abcdnn import InputError, extract

EVENTS = rows(table := toy_table(1000, seed=1), np.flatnonzero(table["nj"] >= 7)[:600])
TWOS = EVENTS | {"genWeight": np.full(600, 2.0)}
SKIM = {"isMC": "True", "xsec": "100", "isSkim": "True"}


@pytest.fixture
def size(tmp_path):
    """The sum of a sample's final weights."""
    data = write(tmp_path / "data.root", toy_table())

    def total(sample, role="background", **more):
        found = extract(config_for(data, samples={"mc": {"role": role, **sample}}, **({"luminosity": 1} | more)))
        return (found.signals["mc"] if role == "signal" else found.backgrounds["mc"].events)["weight"].sum()

    return total


def with_runs(path, table, **runs):
    with uproot.update(write(path, table)) as file:
        file.mktree("Runs", dict.fromkeys(runs, "f8")).extend({k: np.array(v, float) for k, v in runs.items()})
    return str(path)


def weighted(weight):
    def processor(events):
        columns = {name: events[name] for name in ("x", "y", "nj", "nb")}
        return columns | ({"weight": weight(events)} if events.metadata["isMC"] else {})

    return processor


@pytest.mark.parametrize(
    ("columns", "metadata", "expected"),
    [
        ({"skimRescaleGenWeight": np.full(600, 10.0)}, {"sum_genweights": "12000"}, 10),
        ({"skimRescaleGenWeight": np.full(600, 10.0)}, {}, 10),
        ({}, {"sum_genweights": 24000.0}, 5),
        ({}, {}, "no `sum_genweights`"),
        ({"skimRescaleGenWeight": np.full(600, 10.0)}, {"sum_genweights": 24000.0}, "Are some missing"),
    ],
)
def test_a_pocketcoffea_skim(tmp_path, size, columns, metadata, expected):
    sample = {
        "fileset": {"TT": {"files": [str(write(tmp_path / "s.root", TWOS | columns))], "metadata": SKIM | metadata}}
    }
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            size(sample)
    else:
        assert size(sample) == pytest.approx(expected)


def test_merged_files_and_files_that_a_skim_emptied(tmp_path, size):
    merged = with_runs(tmp_path / "a.root", TWOS, genEventSumw=[2000, 0, 1000], genEventSumw_=[0, 3000, 1000])
    empty = with_runs(tmp_path / "b.root", rows(TWOS, slice(0)), genEventSumw=[6000])
    assert size({"files": merged, "xsec": 100}) == pytest.approx(20)
    assert size({"files": [merged, empty], "xsec": 100}) == pytest.approx(10)
    half = {"files": {merged: {"object_path": "Events", "steps": [[0, 300]]}}}
    assert size({"fileset": {"TT": half}, "xsec": 100}) == pytest.approx(20)


def test_another_weight_column_of_a_skim_needs_its_own_sum(tmp_path, size):
    table = TWOS | {"w": np.full(600, 7.0)}
    whole = with_runs(tmp_path / "a.root", table, genEventSumw=[1200], genEventCount=[600])
    skim = {"files": with_runs(tmp_path / "b.root", table, genEventSumw=[12000], genEventCount=[6000])}
    assert size({"files": whole, "xsec": 100, "weight": "w"}) == pytest.approx(100)
    with pytest.raises(InputError, match="is a skim, so the sum of w"):
        size(skim | {"xsec": 100, "weight": "w"})
    assert size(skim | {"xsec": 100, "weight": "w", "sum_of_weights": 42000}) == pytest.approx(10)


def test_physlite_weights_are_the_first_of_a_list(tmp_path, size):
    weights = ak.Array([[1e7, 3e7]] * 600)
    with uproot.recreate(tmp_path / "lite.root") as file:
        types = {name: values.dtype for name, values in EVENTS.items()}
        tree = file.mktree("CollectionTree", types | {"EventInfoAuxDyn.mcEventWeights": "var * float64"})
        tree.extend(EVENTS | {"EventInfoAuxDyn.mcEventWeights": weights})
    sample = {"files": tmp_path / "lite.root", "xsec": 100}
    assert size(sample) == pytest.approx(100)
    assert size(sample, processor=weighted(lambda events: np.full(len(events), 0.9e7))) == pytest.approx(90)


@pytest.mark.parametrize(("generator", "returned"), [(None, 1e7), (None, 3.0), (250.0, 1.0), (2.0, 0.95), (1.0, 1e-4)])
def test_a_processors_weight_that_is_unlike_the_summed_one_is_refused(tmp_path, size, generator, returned):
    path = write(tmp_path / "mc.root", EVENTS | ({"genWeight": np.full(600, generator)} if generator else {}))
    processor = weighted(lambda events: np.full(len(events), returned))
    with pytest.raises(InputError, match="sum_of_weights"):
        size({"files": path, "xsec": 100}, processor=processor)
    assert size({"files": path, "xsec": 100, "sum_of_weights": 600 * returned}, processor=processor) == pytest.approx(
        100
    )


def test_a_k_factor_and_a_weights_object_pass(tmp_path, size):
    def factors(events):
        weights = Weights(len(events))
        weights.add("generator", ak.to_numpy(events.genWeight))
        weights.add("k", np.full(len(events), 2.5))
        return weights

    sample = {"files": write(tmp_path / "mc.root", TWOS), "xsec": 100}
    assert size(sample, processor=weighted(factors)) == pytest.approx(250)


@pytest.mark.parametrize("role", ["background", "signal"])
@pytest.mark.parametrize("processor", [None, weighted(lambda events: 0.9 * events.genWeight)])
def test_a_missing_cross_section_is_not_one(tmp_path, size, role, processor):
    sample = {"files": write(tmp_path / "mc.root", TWOS)}
    with pytest.raises(InputError, match="Give its `xsec`, or a `scale`"):
        size(sample, role, processor=processor)
    assert size(sample | {"scale": 0.5}, role, processor=processor) == pytest.approx(540 if processor else 600)
    unweighted = {"fileset": {"TT": {"files": [str(write(tmp_path / "u.root", EVENTS))], "metadata": {"isMC": True}}}}
    with pytest.raises(InputError, match="has no weights"):
        size(unweighted, role, luminosity=None)


def test_a_processor_may_normalise_by_itself(tmp_path, size):
    processor = weighted(lambda events: events.genWeight * 100 / 1200)
    assert size({"files": write(tmp_path / "mc.root", TWOS)}, processor=processor) == pytest.approx(100)


def test_years_and_extensions_do_not_each_get_everything(tmp_path, size):
    def fileset(*entries):
        paths = (
            write(tmp_path / f"{name}.root", EVENTS | {"y": EVENTS["y"] + i}) for i, (name, _) in enumerate(entries)
        )
        return {
            name: {"files": [str(path)], "metadata": {"isMC": "True", "xsec": "100", "year": year}}
            for (name, year), path in zip(entries, paths, strict=True)
        }

    years = {"fileset": fileset(("TT_2017", "2017"), ("TT_2018", 2018))}
    with pytest.raises(InputError, match="2017 and 2018 would each be scaled"):
        size(years)
    with pytest.raises(InputError, match="Make them one dataset"):
        size({"fileset": fileset(("TT_2017", "2017"), ("TT_ext1_2017", "2017"))})
    with pytest.raises(InputError, match="give each its `year`"):
        size({"fileset": fileset(("TT_UL16APV", None), ("TT_2018", None))})
    assert size({"fileset": fileset(("tW_top", None), ("tW_antitop", None))}) == pytest.approx(200)
    data = {
        f"d{year}": {"files": write(tmp_path / f"d{year}.root", toy_table(seed=year)), "role": "data", "era": year}
        for year in (2017, 2018)
    }
    config = config_for("", eras={2017: 1, 2018: 3}) | {"samples": data | {"mc": years | {"role": "background"}}}
    events = extract(config).backgrounds["mc"].events
    assert np.bincount(events["era_index"], events["weight"]) == pytest.approx([100, 300])


def test_a_k_factor_does_not_excuse_two_years(tmp_path, size):
    def entry(name, shift, **metadata):
        path = write(tmp_path / f"{name}.root", TWOS | {"y": TWOS["y"] + shift})
        return {name: {"files": [path], "metadata": {"isMC": "True", "xsec": 100, "isSkim": "None", **metadata}}}

    years = entry("a", 0, year=2017) | entry("b", 1, year=2018)
    assert size({"fileset": years, "scale": 0.5}) == pytest.approx(100)
    for fileset in (
        years,
        entry("TT-v1", 0) | entry("TT_ext1-v2", 1),
        entry("c", 0, sample="TT") | entry("d", 1, sample="TT"),
    ):
        with pytest.raises(InputError, match="would each"):
            size({"fileset": fileset, "scale": 1.1})


def test_sums_that_other_frameworks_record(tmp_path, size):
    def skim(name, tree, record, **sums):
        with uproot.update(write(tmp_path / name, TWOS | {"weight_mc": TWOS["genWeight"]}, tree)) as file:
            file.mktree(record, dict.fromkeys(sums, "f8")).extend(
                {key: np.array([x], float) for key, x in sums.items()}
            )
        return {"files": f"{tmp_path / name}:{tree}", "xsec": 100}

    assert size(skim("a.root", "ana/Events", "ana/Runs", genEventSumw=12000)) == pytest.approx(10)
    atlas = skim("b.root", "nominal", "sumWeights", totalEventsWeighted=12000)
    assert size(atlas | {"weight": "weight_mc"}) == pytest.approx(10)
    pq.write_table(pa.table(TWOS, metadata={"sum_genw_presel": "12000.0"}), tmp_path / "c.parquet")
    assert size({"files": tmp_path / "c.parquet", "xsec": 100}) == pytest.approx(10)
    bare = write(tmp_path / "bare.root", TWOS | {"y": TWOS["y"] + 1})
    with pytest.raises(InputError, match="not all its files record"):
        size({"files": [f"{tmp_path}/a.root:ana/Events", bare], "xsec": 100})


@pytest.mark.parametrize(
    ("sample", "weight"),
    [({"weight": "mcWeight"}, None), ({}, lambda e: 0.55 * e.genWeight), ({}, lambda e: np.full(len(e), 0.97))],
)
def test_no_weight_of_the_generators_is_taken_for_a_final_one(tmp_path, size, sample, weight):
    path = write(tmp_path / "mc.root", EVENTS | dict.fromkeys(["mcWeight", "genWeight"], np.full(600, 250.0)))
    with pytest.raises(InputError, match="Give its `xsec`"):
        size({"files": path, **sample}, "signal", processor=weight and weighted(weight))


def test_a_scale_factor_that_brings_a_weight_near_one_passes(tmp_path, size):
    sample = {"files": write(tmp_path / "mc.root", EVENTS | {"genWeight": np.full(600, 1.3)}), "xsec": 100}
    assert size(sample, processor=weighted(lambda events: 0.85 * events.genWeight)) == pytest.approx(85)
