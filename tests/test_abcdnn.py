"""ABCDnn in each of its modes, against toys with known truth."""

from functools import partial

import numpy as np
import pytest
from flow_toys import GRID, cells_of, counts, deciles, jets, merged, shape_error, truth_of, weighted
from shapes import shapes_of

from coffea_abcdnn.core.columns import length, take, weights
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import Regions
from coffea_abcdnn.core.samples import Background, Samples
from coffea_abcdnn.core.template import Binning
from coffea_abcdnn.flow import constants
from coffea_abcdnn.methods.abcd.estimate import estimate_abcd
from coffea_abcdnn.methods.abcdnn import estimate as abcdnn
from coffea_abcdnn.methods.abcdnn.estimate import estimate_abcdnn

SIZE = 40_000
XY = ["x", "y", lambda table: table["x"] / table["y"]]


@pytest.fixture
def predict(monkeypatch):
    """The signal region alone: most tests have no use for the closure test."""
    monkeypatch.setattr(abcdnn, "held_out", lambda regions: [])
    monkeypatch.setattr(constants, "PREDICTED_ROWS", 200_000)

    def run(samples, regions=GRID, features=("x", "y"), region="signal", **options):
        samples = samples if isinstance(samples, Samples) else Samples(samples)
        return estimate_abcdnn(samples, regions, features, **{"members": 1} | options)[0].predictions[region]

    return run


def check(prediction, make, observables, regions=GRID, region="signal", size=SIZE, limit=0.04, least_pull=0.5):
    """The shape is near the truth, its errors are of the size of its misses, and the yield is within its own."""
    truth = truth_of(make, regions, region)
    error = shape_error(prediction.events(), truth, observables)

    def pull(shape):
        pulls = []
        for binning in (deciles(observable, truth) for observable in observables):
            template, true = shape.template(binning), binning.fill(truth).scaled(1 / length(truth))
            pulls.extend((template.values - true.values) / np.hypot(template.errors(), true.errors()))
        return np.sqrt(np.mean(np.square(pulls)))

    expected = length(truth) * size / 600_000
    assert error < limit
    assert least_pull < pull(getattr(prediction.shape, "moved", prediction.shape)) < 1.3
    # With no region held out, a blend also doubts which model is right, although in these toys the flows are.
    assert 0.4 < pull(prediction.shape) < 1.3
    assert prediction.total.value == pytest.approx(expected, abs=3 * prediction.total.error + 0.01 * expected)


@pytest.mark.parametrize("transform", ["both", "morph", "reweight"])
def test_each_transform_predicts_the_corner(predict, transform):
    data = jets(np.random.default_rng(0), SIZE)
    assert shape_error(cells_of(data, GRID, GRID.control), truth_of(jets, GRID), XY) > 0.5
    check(predict(data, transform=transform), jets, XY)


def test_reweighted_events_are_the_source_events_themselves(predict):
    data = jets(np.random.default_rng(0), 8000) | {"event": np.arange(8000) + 2**40}
    events = predict(data, transform="reweight", members=2).events()
    control = cells_of(data, GRID, GRID.control)
    order = np.argsort(events["event"])
    for name in ("event", "x", "y"):
        np.testing.assert_array_equal(events[name][order], control[name])


def test_regions_that_do_not_overlap_are_morphed_and_never_reweighted(predict):
    apart = partial(jets, tag_shift=4)
    data = apart(np.random.default_rng(1), SIZE)
    check(predict(data), apart, XY)
    tilted = data | {"y": data["y"] * np.exp(data["nj"] - 4.0)}
    with pytest.raises(InputError, match="do not overlap"):
        predict(tilted, transform="reweight")


def test_three_controls(predict):
    def make(generator, size):
        table, lepton = jets(generator, size), generator.random(size) < 0.4
        return table | {"lepton": lepton.astype(int), "y": table["y"] * (1 + 0.15 * lepton)}

    regions = Regions.grid({"nj": [4, 5, 6], "nb": [1, 2], "lepton": [0, 1]})
    check(predict(make(np.random.default_rng(2), SIZE), regions), make, XY, regions)


def test_a_continuous_control(predict):
    def make(generator, size):
        table, isolation = jets(generator, size), generator.exponential(0.3, size).clip(max=1)
        return table | {"iso": isolation, "x": table["x"] * np.exp(-0.5 * isolation)}

    regions = Regions.grid({"iso": [0, 0.1, 0.3], "nb": [1, 2]}, {"signal": {"iso": 0, "nb": 2}})
    check(predict(make(np.random.default_rng(3), SIZE), regions), make, XY, regions)


def test_a_mass_window_with_one_control(predict):
    def make(generator, size):
        mass, (a, b) = 50 + generator.exponential(70, size), generator.normal(size=(2, size))
        return {"mass": mass, "x": mass * np.exp(0.25 * a), "y": 3 + 0.6 * a + b * (1 + mass / 300)}

    regions = Regions.grid({"mass": [50, 80, 110, 140, 170, 200]}, {"signal": {"mass": 110}}, [{"mass": 200}])
    check(predict(make(np.random.default_rng(4), SIZE), regions), make, ["x", "y"], regions)


def test_two_signal_regions_and_a_region_left_out(predict):
    edges, signal = {"nj": [4, 5, 6, 7], "nb": [1, 2]}, {"near": {"nj": 6, "nb": 2}, "far": {"nj": 7, "nb": 2}}
    regions = Regions.grid(edges, signal, [{"nj": 5, "nb": 2}])
    data = jets(np.random.default_rng(5), SIZE)
    data["x"][np.isin(regions.cells(data), regions.excluded)] *= 3
    for name in signal:
        check(predict(data, regions, region=name), jets, XY, regions, name, limit=0.055)


def test_fifteen_features(predict):
    def make(generator, size):
        table, noise = counts(generator, size), generator.normal(size=(15, size))
        shift = 0.3 * (table["nj"] - 4) + 0.25 * (table["nb"] - 1)
        return table | {f"f{i}": np.exp(0.3 * (noise[i] + 0.5 * noise[i - 1] + np.cos(i) * shift)) for i in range(15)}

    regions, names = Regions.grid({"nj": [4, 6], "nb": [1, 2]}), [f"f{i}" for i in range(15)]
    prediction = predict(make(np.random.default_rng(6), 20_000), regions, names)
    check(prediction, make, [*names, lambda table: table["f3"] / table["f4"]], regions, size=20_000, limit=0.07)


def minor_background(generator, size):
    table = counts(generator, size)
    return table | {"x": generator.normal(170, 15, size), "y": generator.normal(45, 6, size)}


def test_a_background_of_a_fifth_is_subtracted(predict):
    generator = np.random.default_rng(7)
    data = merged(jets(generator, SIZE), minor_background(generator, SIZE // 4))
    known = weighted(minor_background(generator, SIZE), 0.25)
    prediction = predict(Samples(data, backgrounds={"top": Background(known, 0.1)}))
    check(prediction, jets, XY)
    events = prediction.events()
    np.testing.assert_array_equal(events["subtracted"], events["weight"] < 0)
    assert shape_error(predict(data).events(), truth_of(jets, GRID), XY) > 0.12


def test_signed_weights(predict):
    generator = np.random.default_rng(8)
    extra = [jets(generator, SIZE // 8, tag_shift=-1) for _ in range(2)]
    check(predict(merged(jets(generator, SIZE), extra[0], weighted(extra[1], -1))), jets, XY)


def simulated(generator, size, scale=1.12):
    table = jets(generator, size)
    table |= {"x": scale * table["x"], "y": table["y"] ** 0.9 * 1.4}
    return weighted(table, np.where(generator.random(size) < 0.08, -0.5, 0.5))


@pytest.mark.parametrize(("source", "normalisation"), [("simulation", "abcd"), ("transfer", "simulation")])
def test_simulation_is_carried_over_to_data(predict, source, normalisation):
    generator = np.random.default_rng(9)
    samples = Samples(jets(generator, SIZE), simulated(generator, SIZE))
    assert shape_error(cells_of(samples.simulation, GRID, GRID.signal["signal"]), truth_of(jets, GRID), XY) > 0.2
    # The distance to a prediction from the data alone is in the band, although this simulation is right.
    check(predict(samples, source=source, normalisation=normalisation), jets, XY, limit=0.06, least_pull=0.4)


def test_simulation_brings_what_only_the_signal_region_has(predict):
    def with_corner(table):
        return table | {"y": table["y"] * (1 + 0.2 * (table["nj"] >= 6) * (table["nb"] >= 2))}

    generator = np.random.default_rng(10)
    data, simulation = jets(generator, SIZE), with_corner(simulated(generator, SIZE))
    prediction = predict(Samples(data, simulation), source="simulation")
    truth = truth_of(lambda *given: with_corner(jets(*given)), GRID)
    assert shape_error(prediction.events(), truth, XY) < 0.1 < 0.3 < shape_error(truth_of(jets, GRID), truth, XY)
    by_y, trend = deciles("y", truth), truth_of(jets, GRID)
    untested = by_y.fill(trend).values / length(trend) - by_y.fill(truth).values / length(truth)
    doubt = shapes_of(prediction.template(by_y))["extrapolation"] / prediction.total.value
    assert doubt.cumsum() == pytest.approx(untested.cumsum(), abs=0.04)


def awkward_features(generator, size):
    """A hard cut, an ordering, a fraction, an integer, and a default of −1."""
    table = counts(generator, size)
    shift = 0.3 * (6 - table["nj"]) + 0.2 * (2 - table["nb"])
    second, first = np.sort(20 + generator.exponential(25 * np.exp(0.3 * shift), (2, size)), axis=0)
    table |= {"first": first, "second": second, "tracks": generator.poisson(4 - shift)}
    table["fraction"] = generator.beta(2 + shift, 1.2)
    table["top"] = np.where(generator.random(size) < 0.2 + 0.1 * shift, -1, generator.normal(170, 20, size))
    return table


def test_cuts_orderings_integers_and_spikes_come_out_as_such(predict):
    names = ["first", "second", "tracks", "fraction", "top"]
    prediction = predict(awkward_features(np.random.default_rng(11), SIZE), features=names)
    events, truth = prediction.events(), truth_of(awkward_features, GRID)
    assert (events["first"] >= events["second"]).all()
    assert events["second"].min() >= 20
    assert 0 <= events["fraction"].min() < events["fraction"].max() <= 1
    assert (events["tracks"] == np.rint(events["tracks"])).all()
    assert events["tracks"].min() == 0
    assert not ((events["top"] != -1) & (events["top"] < 50)).any()
    assert np.average(events["top"] == -1, weights=weights(events)) == pytest.approx(
        np.mean(truth["top"] == -1), abs=0.02
    )
    check(prediction, awkward_features, names)


def test_a_narrow_peak_stays_narrow_and_in_place(predict):
    def make(generator, size):
        table = jets(generator, size)
        table["x"] = np.where(generator.random(size) < 0.2, generator.normal(91, 2, size), table["x"])
        return table

    events, truth = predict(make(np.random.default_rng(12), SIZE)).events(), truth_of(make, GRID)
    inside = [np.average(abs(table["x"] - 91) < 3, weights=weights(table)) for table in (events, truth)]
    assert inside[0] == pytest.approx(inside[1], rel=0.15)


def test_the_valley_between_two_fixed_peaks_stays_empty(predict):
    def make(generator, size):
        table = counts(generator, size)
        low = generator.random(size) < 0.1 * (table["nj"] - 2)
        return table | {"x": np.where(low, generator.normal(91, 3, size), generator.normal(170, 15, size))}

    events = predict(make(np.random.default_rng(18), 20_000), features=["x"]).events()
    shares = [np.average(abs(t["x"] - 110) < 10, weights=weights(t)) for t in (events, truth_of(make, GRID))]
    assert shares[0] < 2.5 * shares[1] < 0.003


def test_a_rare_default_and_a_narrow_feature_far_from_zero_are_kept():
    data = jets(generator := np.random.default_rng(19), 20_000)
    data["score"] = np.where(np.arange(20_000) % 333, generator.beta(0.5 * (data["nj"] + data["nb"]), 4), -999)
    data["time"] = 1.7e9 + generator.normal(5 * (data["nb"] - 2), 30)
    estimate, model = estimate_abcdnn(
        Samples(data), Regions.grid({"nj": [4, 6], "nb": [1, 2]}), ["score", "time"], members=1
    )
    applied = model.apply(data)
    for events in (estimate.predictions["signal"].events(), take(applied, applied["weight"] > 0)):
        weight, time = weights(events), events["time"] - 1.7e9
        assert np.average(events["score"] == -999, weights=weight) == pytest.approx(0.003, rel=0.4)
        assert ((events["score"] == -999) | (events["score"] > 0)).all()
        assert np.average(time, weights=weight) == pytest.approx(0, abs=2)
        assert np.sqrt(np.average(time**2, weights=weight)) == pytest.approx(30, rel=0.05)
        assert len(np.unique(time)) > 10_000


def test_many_features_keep_structure_that_nobody_declared(predict):
    def distance(table):
        return np.hypot(table["f0"] - table["f1"], table["f2"] - table["f3"])

    def make(generator, size):
        table = jets(generator, size)
        table |= {f"f{i}": generator.normal(0, 1.4 - 0.05 * table["nj"]) for i in range(6)}
        return take(table, distance(table) > 0.4)

    events = predict(make(np.random.default_rng(20), SIZE), features=["x", *(f"f{i}" for i in range(6))]).events()
    assert distance(events).min() > 0.4
    assert shape_error(events, truth_of(make, GRID), ["x", distance]) < 0.05


def bounded_sum(generator, size):
    table = jets(generator, size)
    rest = generator.exponential(8 * (7.1 - table["nj"])) * (generator.random(size) < 0.7)
    return table | {"z": table["x"] + table["y"] + rest}


def cut_on_a_ratio(generator, size):
    table = jets(generator, size) | {"z": generator.normal(size=size)}
    return take(table, table["y"] > 0.3 * table["x"])


def clear_cone(generator, size):
    table = jets(generator, size)
    table |= {name: generator.normal(0, 1.4 - 0.15 * table["nj"]) for name in "yz"}
    return take(table, np.hypot(table["y"], table["z"]) > 0.4)


@pytest.mark.parametrize(
    ("make", "margin"),
    [
        (bounded_sum, lambda table: table["z"] - table["x"] - table["y"]),
        (cut_on_a_ratio, lambda table: table["y"] / table["x"] - 0.3),
        (clear_cone, lambda table: np.hypot(table["y"], table["z"]) - 0.4),
    ],
)
def test_few_features_keep_an_edge_that_nobody_declared(predict, make, margin):
    prediction = predict(make(np.random.default_rng(22), SIZE), features="xyz")
    assert margin(prediction.shape.moved.events()).min() < -0.005
    assert margin(prediction.events()).min() > -1e-4
    assert shape_error(prediction.events(), truth_of(make, GRID), "xyz") < 0.07


def test_angles_keep_their_seam(predict):
    def make(generator, size):
        table, phi = jets(generator, size), generator.vonmises(3, 0.5, size)
        return table | {"phi": phi, "opposite": (phi + generator.normal(0, 0.05 * table["nj"])) % (2 * np.pi) - np.pi}

    observables = ["phi", lambda table: np.cos(table["phi"] - table["opposite"])]
    events = predict(make(np.random.default_rng(23), SIZE), features=["x", "phi", "opposite"]).events()
    assert shape_error(events, truth_of(make, GRID), observables) < 0.07


def test_events_beyond_those_that_the_density_ratio_is_fitted_to_are_weighted_too(predict, monkeypatch):
    monkeypatch.setattr(constants, "FITTED_NUMBERS", 3e6)
    data = jets(np.random.default_rng(24), SIZE) | {"event": np.arange(SIZE)}
    prediction = predict(data, transform="reweight")
    np.testing.assert_array_equal(np.sort(prediction.events()["event"]), cells_of(data, GRID, GRID.control)["event"])
    check(prediction, jets, XY, limit=0.05)


def test_a_large_region_gets_rows_in_proportion_each_from_its_own_source_event(predict, monkeypatch):
    monkeypatch.setattr(constants, "PREDICTED_ROWS", 5000)
    monkeypatch.setattr(constants, "LARGE_REGION", 1000)
    prediction = predict(jets(np.random.default_rng(25), SIZE) | {"event": np.arange(SIZE)}, transform="morph")
    assert len(np.unique(prediction.events()["event"])) == pytest.approx(5 * prediction.total.value, abs=2)


def test_a_bin_beyond_the_last_event_has_an_error(predict):
    template = predict(jets(np.random.default_rng(21), 4000), features=["x"]).template(Binning("x", [0, 5000, 9000]))
    assert template.values[1] == 0
    assert 0.05 < template.errors()[1] < 2


def test_the_result_depends_on_the_seed_alone_and_never_on_the_signal_region(predict):
    data = jets(np.random.default_rng(13), 8000) | {"event": np.arange(8000)}
    spoilt = data | {"x": np.where(GRID.cells(data) == 5, np.nan, data["x"])}
    first, *others = (predict(each).events() for each in (data, spoilt, cells_of(data, GRID, GRID.control)))
    for other in others:
        np.testing.assert_equal(other, first)
    assert not np.array_equal(predict(data, seed=1).events()["x"], first["x"])


def test_members_train_alike_as_a_batch_and_as_tasks(predict):
    data = jets(np.random.default_rng(14), 8000)
    batch, tasks = (predict(data, members=3, map_members=each).events() for each in (None, map))
    np.testing.assert_allclose(batch["x"], tasks["x"], rtol=2e-3)


def test_the_closure_test_never_sees_its_own_region():
    data = jets(np.random.default_rng(15), 8000)
    spoilt = data | {"x": data["x"] * np.where(GRID.cells(data) == 3, 1.5, 1)}
    done = []
    estimates = [
        estimate_abcdnn(Samples(each), GRID, ["x"], members=1, progress=done.append)[0] for each in (data, spoilt)
    ]
    [clean], [dirty] = (each.closures for each in estimates)
    assert clean.region == "5 ≤ nj < 6, nb ≥ 2"
    for part in ("moved", "weighted"):  # The region's data choose the two models' shares, and nothing else.
        np.testing.assert_equal(*(getattr(each.prediction.shape, part).events() for each in (clean, dirty)))
    np.testing.assert_allclose(dirty.observed["x"], 1.5 * clean.observed["x"])
    assert 0 < min(done) < max(done) == 1
    assert set(estimates[0].fitted) == {GRID.label(cell) for cell in GRID.control}


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda data: take(data, GRID.cells(data) != 1), {}, "4 ≤ nj < 5, nb ≥ 2 is empty"),
        (lambda data: take(data, slice(300)), {}, "effective events"),
        (lambda data: data | {"x": np.where(data["nj"] == 4, np.nan, 1)}, {}, "'x' of data is NaN"),
        (dict, {"features": ["xx"]}, "Did you mean 'x'"),
        (dict, {"features": ["x", "nj"]}, "control variable"),
        (dict, {"features": [f"f{i}" for i in range(33)]}, "1 to 32 features"),
        (dict, {"source": "simulation"}, "role: simulation"),
        (dict, {"transform": "morf"}, "Did you mean 'morph'"),
        (dict, {"bounds": {"x": (100, None)}}, "outside its bounds"),
        (dict, {"device": "abacus"}, "'abacus' cannot be used"),
    ],
)
def test_bad_input_names_its_cause(predict, change, options, message):
    with pytest.raises(InputError, match=message):
        predict(change(jets(np.random.default_rng(16), 4000)), **options)


def test_constant_and_duplicated_features_do_no_harm(predict):
    data = jets(np.random.default_rng(17), 8000)
    events = predict(data | {"same": data["x"], "flat": np.full(8000, 2.5)}, features=["x", "same", "flat"]).events()
    assert (events["flat"] == 2.5).all()
    np.testing.assert_array_equal(events["same"], events["x"])
    assert shape_error(events, truth_of(jets, GRID), ["x"]) < 0.12


@pytest.mark.parametrize("method", ["abcd", "abcdnn"])
def test_a_region_that_cannot_be_held_out_does_not_stop_the_run(method):
    """Without the open bin, the density never falls, so nothing says how far that bin goes."""
    generator = np.random.default_rng(26)
    data = {"mass": generator.normal(0, 1, 6000), "x": generator.normal(size=6000)}
    regions = Regions.grid({"mass": [-2, -1.6, -1.2, -0.9, -0.6]}, {"signal": {"mass": -0.9}})
    if method == "abcd":
        found = estimate_abcd(Samples(data), regions, {"x": Binning("x", [-3, 0, 3])})
    else:
        found, _ = estimate_abcdnn(Samples(data), regions, ["x"], members=1)
    assert len(found.closures) < len(abcdnn.held_out(regions))
    total = found.predictions["signal"].total
    assert total.value == pytest.approx((regions.cells(data) == 3).sum(), abs=2 * total.error)
