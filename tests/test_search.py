"""Eras, categories, systematics and signal hypotheses, against reruns and known truth."""

import json

import awkward as ak
import numpy as np
import pyhf
import pytest
import uproot
from coffea.analysis_tools import Weights
from flat_files import config_for, in_signal_region, read_parquet, rows, toy_table, write

from coffea_abcdnn import InputError, Result, Search, combine, extract, limits, measure, run
from coffea_abcdnn.report.limits import write_limits
from coffea_abcdnn.workflow.runs import combine_runs

pytestmark = pytest.mark.usefixtures("no_figures")

EDGES = [0, 40, 55, 70, 85, 100, 120, 200]
FEATURES = {"x": {"bins": EDGES}}
ERAS = {"2017": "40/fb", "2018": "60/fb"}


def events(size, seed, scale=1.0, tagged=0.4, corner=0.0, peak=None):
    """A background that extended ABCD predicts exactly, or with `peak` and a share in the `corner`, a signal."""
    rng = np.random.default_rng(seed)
    nj, nb = rng.choice([7, 8, 9], size, p=[4 / 7, 2 / 7, 1 / 7]), 2 + (rng.random(size) < tagged)
    moved = rng.random(size) < corner
    x = rng.normal(peak, 8, size) if peak else scale * rng.gamma(5, 14, size)
    y = rng.normal(size=size)
    return {"x": x, "y": y, "nj": np.where(moved, 9, nj), "nb": np.where(moved, 3, nb), "up": y > 0, "down": y <= 0}


def sample(folder, name, table, role, **more):
    return {name: {"files": str(write(folder / f"{name}.parquet", table)), "role": role, **more}}


def search(samples, **more):
    return config_for("", features=FEATURES, **more) | {"samples": samples}


def histogram(table):
    return np.histogram(table["x"].clip(1, 199), EDGES)[0]


def workspace(folder):
    return json.loads((folder / "workspace.json").read_text())


def parameters(specification):
    return {m["name"] for channel in specification["channels"] for s in channel["samples"] for m in s["modifiers"]}


def fitted(folder, counts):
    """Fit other data with a folder's workspace."""
    specification = workspace(folder)
    for channel, data in zip(specification["observations"], counts, strict=True):
        channel["data"] = np.asarray(data, float).tolist()
    (folder / "other.json").write_text(json.dumps(specification))
    return measure(folder / "other.json")


def test_eras_that_differ_are_each_predicted_and_add_up(tmp_path):
    tables = {"2017": events(100_000, 0), "2018": events(150_000, 1, scale=1.15, tagged=0.5)}
    samples = {k: v for era, t in tables.items() for k, v in sample(tmp_path, f"d{era}", t, "data", era=era).items()}
    result = run(search(samples, eras=ERAS), tmp_path / "out")
    channels = Result.load(tmp_path / "out").fit_inputs().channels
    assert [channel.name for channel in channels] == ["channel_2017", "channel_2018"]
    written = read_parquet(tmp_path / "out/events")
    for channel, (era, table) in zip(channels, tables.items(), strict=True):
        truth, predicted = histogram(rows(table, in_signal_region(table))), channel.prediction
        residual = truth - predicted.values
        assert residual @ np.linalg.solve(predicted.covariance() + np.diag(truth), residual) < 18
        assert result.hist("x", era=era)["nominal", :].values() == pytest.approx(predicted.values)
        assert written[f"weight_{era}"].sum() == pytest.approx(predicted.total, rel=2e-3)
    assert sum(each.prediction.values for each in channels) == pytest.approx(result.templates["signal"]["x"].values)


def test_splitting_the_same_events_into_eras_changes_no_fit(tmp_path):
    table, signal = events(40_000, 0), sample(tmp_path, "s", events(5000, 1, corner=1, peak=100), "signal", scale=0.02)
    run(search(sample(tmp_path, "data", table, "data") | signal), tmp_path / "one")
    parts = {
        k: v
        for i in range(4)
        for k, v in sample(tmp_path, f"d{i}", rows(table, slice(i, None, 4)), "data", era=i).items()
    }
    result = run(search(parts | signal, eras=dict.fromkeys(range(4), 1)), tmp_path / "four")
    truth = histogram(rows(table, in_signal_region(table))) + np.array([0, 0, 0, 0, 60, 40, 0])
    one, four = fitted(tmp_path / "one/fit", [truth]), fitted(tmp_path / "four/fit", [truth / 4] * 4)
    assert four.mu == pytest.approx(one.mu, abs=0.1 * one.error)
    assert four.error == pytest.approx(one.error, rel=0.05)
    # Differences that are only noise are shrunk far below the 10% that a bin of one era fluctuates by.
    shares = (
        np.array([each.prediction.values for each in result.fit_inputs().channels])
        / result.templates["signal"]["x"].values
    )
    assert abs(4 * shares - 1).max() < 0.04


def test_separate_runs_share_their_methods_bias_and_never_their_statistics(tmp_path):
    cards = []
    for seed in range(2):
        table = events(30_000, seed)
        table["x"] *= 1 + 0.15 * (table["nj"] == 8) * (table["nb"] == 3)  # This fails the closure test.
        run(search(sample(tmp_path, "data", table, "data")), tmp_path / str(seed))
        lines = (tmp_path / f"{seed}/fit/datacard.txt").read_text().splitlines()
        cards.append({line.split()[0] for line in lines if line.split()[1:2] in (["shape"], ["lnN"])})
    assert any("nonclosure" in name for name in cards[0] & cards[1])
    assert all(any("stat" in name for name in card) for card in cards)
    assert not any("stat" in name for name in cards[0] & cards[1])
    combine_runs([tmp_path / "0", tmp_path / "1"], tmp_path / "both")
    assert parameters(workspace(tmp_path / "both")) >= cards[0] & cards[1]
    assert "Validation FAILED in channel2" in str(measure(tmp_path / "both"))


def test_each_category_is_the_run_on_its_events(tmp_path):
    table = events(30_000, 0)
    found = run(search(sample(tmp_path, "data", table, "data"), categories=["up", "down"]), tmp_path / "out")
    for name in found:
        alone = run(search(sample(tmp_path, "data", rows(table, table[name]), "data")), tmp_path / name)
        assert Search.load(tmp_path / "out")[name].hist("x") == alone.hist("x")
    assert Search.load(tmp_path / "out").summary() == json.loads(json.dumps(found.summary()))
    assert [each["name"] for each in workspace(tmp_path / "out/fit")["channels"]] == ["channel_up", "channel_down"]
    with pytest.raises(InputError, match=r"Search.load"):
        Result.load(tmp_path / "out")
    with pytest.raises(InputError, match="'up' and 'down' overlap"):
        run(
            search(sample(tmp_path, "data", table | {"down": table["y"] < 1}, "data"), categories=["up", "down"]),
            tmp_path / "out",
        )


def varying(forced=None):
    """A processor with a shift and weights. `forced` makes one variation the nominal."""

    def processor(batch):
        x, simulated = ak.to_numpy(batch.x), batch.metadata["isMC"]
        shift = (batch.metadata["shift"] or forced) if simulated else None
        columns = {"x": x * {"jesUp": 1.06, "jesDown": 0.97}.get(shift, 1), "nj": batch.nj, "nb": batch.nb}
        if not simulated:
            return columns
        weights, tilt = Weights(len(x)), (x / 80) ** 0.4 * 1.1 ** ak.to_numpy(batch.nb - 2)
        weights.add("tilt", np.ones(len(x)), weightUp=tilt, weightDown=tilt**-0.5)
        noise = np.random.default_rng(0).lognormal(0.05, 0.1, len(x))
        weights.add("noise", np.ones(len(x)), weightUp=noise)
        columns |= {"low": np.where(x < 100, 0.8, 1), "high": np.where(x < 100, 1.3, 1)}
        fixed = {"tiltUp": tilt, "tiltDown": tilt**-0.5, "stepUp": columns["high"], "xsecDown": np.full(len(x), 0.9)}
        return columns | {"weight": fixed.get(forced, weights)}

    return processor


@pytest.fixture(scope="module")
def with_top(tmp_path_factory):
    folder, top = tmp_path_factory.mktemp("top"), events(100_000, 1, scale=1.3, tagged=0.7)
    data = {name: np.r_[values, top[name][:20_000]] for name, values in events(100_000, 0).items()}
    top["x"] = top["x"] + 1e-3  # Simulation, which the data must not hold.
    samples = sample(folder, "data", data, "data") | sample(folder, "top", top, "background", scale=0.2)
    return samples | sample(folder, "s", events(20_000, 2, corner=0.4, peak=100), "signal", scale=0.02)


SYSTEMATICS = {"jes": {"shift": True}, "step": {"weight": ["low", "high"]}, "xsec": {"rate": ["-10%", "5%"]}}


@pytest.mark.parametrize("variation", ["jesUp", "jesDown", "tiltUp", "tiltDown", "stepUp", "xsecDown"])
def test_a_varied_template_is_that_of_a_rerun(with_top, tmp_path, variation):
    [nominal] = (
        run(search(with_top, processor=varying(), systematics=SYSTEMATICS), tmp_path / "a").fit_inputs().channels
    )
    [rerun] = run(search(with_top, processor=varying(variation)), tmp_path / "b").fit_inputs().channels

    def contents(channel, name):
        def of(template):
            return template.variations().get(name, template).values

        return [
            of(channel.prediction),
            of(channel.backgrounds["top"]),
            of(channel.signals["s"]) - of(channel.absorbed["s"]),
        ]

    for before, ours, truth in zip(
        contents(nominal, "nominal"), contents(nominal, variation), contents(rerun, "nominal"), strict=True
    ):
        assert np.linalg.norm(ours - truth) < 0.2 * np.linalg.norm(truth - before) + 1e-3 * np.linalg.norm(before)


def test_a_weights_object_needs_no_config_and_its_noise_is_pruned_and_listed(with_top, tmp_path):
    summary = run(search(with_top, processor=varying()), tmp_path / "out").summary()
    [top] = (each for each in workspace(tmp_path / "out/fit")["channels"][0]["samples"] if each["name"] == "top")
    kinds = {(each["name"], each["type"]): each["data"] for each in top["modifiers"]}
    assert kinds.keys() >= {("tilt", "histosys"), ("tilt", "normsys"), ("noise", "normsys")}
    assert ("noise", "histosys") not in kinds
    assert kinds["noise", "normsys"]["hi"] == pytest.approx(np.exp(0.055), abs=0.005)
    assert ["top", "noise"] in summary["channels"]["channel"]["pruned_shapes"]


@pytest.mark.parametrize(
    ("systematic", "message"),
    [
        ({"jer": {"shift": True}}, "must apply the shift"),
        ({"pdf": {"weight": ["a", "b"]}}, "returns no column 'a'"),
        ({"pdf": {"per_era": True}}, "is in no Weights"),
        ({"tilt": {"rate": "2%"}}, "both a variation"),
        ({"lumi": {"rate": 1.025}}, "factor or a change"),
        ({"lumi": {"rate": [0.95, 0.99]}}, "factor or a change"),
        ({"mu": {"rate": "2%"}}, "another parameter"),
        ({"sf": {"weight": ["w_up", "w_dn"]}}, "down column first"),
        ({"sf": {"weight": ["high", "high"]}}, "times the nominal"),
        ({"lumi": {"rate": "2%", "samples": "tpo"}}, "Did you mean 'top'"),
    ],
)
def test_a_systematic_that_would_do_nothing_or_the_wrong_thing_is_refused(with_top, tmp_path, systematic, message):
    with pytest.raises(InputError, match=message):
        run(search(with_top, processor=varying(), systematics=systematic), tmp_path / "out")


def test_systematics_by_era_and_on_one_eras_sample(tmp_path):
    samples = {}
    for seed, era in enumerate(ERAS):
        samples |= sample(tmp_path, f"d{era}", events(30_000, seed), "data", era=era)
        samples |= sample(tmp_path, f"top{era}", events(5000, 5 + seed), "background", era=era, scale=0.5)
        samples |= sample(
            tmp_path, f"s{era}", events(1000, 7 + seed, corner=1, peak=90), "signal", era=era, scale=0.1, hypothesis="s"
        )
    systematics = {
        "lumi": {"rate": "2%"},
        "btag": {"rate": "5%", "per_era": True},
        "early": {"rate": "20%", "samples": "*2017"},
    }
    run(search(samples, eras=ERAS, systematics=systematics), tmp_path / "out")
    for channel, era in zip(workspace(tmp_path / "out/fit")["channels"], ERAS, strict=True):
        rates = {
            s["name"]: {m["name"]: m["data"]["hi"] for m in s["modifiers"] if m["type"] == "normsys"}
            for s in channel["samples"]
        }
        expected = {"lumi": 1.02, f"btag_{era}": 1.05} | ({"early": 1.2} if era == "2017" else {})
        assert [rates["s"], rates[f"top{era}"]] == [pytest.approx(expected)] * 2
        # What is subtracted has the data's shape, so the prediction falls by as many events as the background gains.
        assert rates["prediction"].get("early", 1) == pytest.approx(
            1 - 0.2 * 2500 / 27_500 * (era == "2017"), abs=0.006
        )


def test_a_shift_or_a_signal_of_one_era_moves_that_eras_prediction(tmp_path):
    def processor(batch):
        early = batch.metadata["year"] == "2017"
        factor = {"jesUp": 1.1, "jesDown": 0.9}.get(batch.metadata["shift"], 1) if early else 1
        return {"x": batch.x * factor, "nj": batch.nj, "nb": batch.nb}

    samples = sample(tmp_path, "s", events(20_000, 9, corner=0.15, peak=100), "signal", era="2017", scale=0.05)
    for seed, era in enumerate(ERAS):
        samples |= sample(tmp_path, f"d{era}", events(50_000, seed), "data", era=era)
        samples |= sample(tmp_path, f"top{era}", events(20_000, 5 + seed), "background", era=era, scale=0.5)
    settings = {"processor": processor, "systematics": {"jes": {"shift": True}}, "validation": {"injection": "s"}}
    result = run(search(samples, eras=ERAS, **settings), tmp_path / "out")
    early, late = (
        each.prediction.variations()["jesUp"].values / each.prediction.values for each in result.fit_inputs().channels
    )
    assert early[0] > 1.04
    assert late == pytest.approx(1)
    assert result.summary()["injection"]["s"]["recovered"] == pytest.approx(1, abs=0.15)


def test_scans_keep_rival_models_apart_and_join_eras_and_jobs(tmp_path):
    def hypotheses(**signals):
        samples = {name: {"role": "signal", "scan": True, "scale": 1, **each} for name, each in signals.items()}
        for seed, era in enumerate(ERAS):
            samples |= sample(tmp_path, f"d{era}", events(2000, seed), "data", era=era)
        return {name: len(each["x"]) for name, each in extract(search(samples, eras=ERAS)).signals.items()}

    paths = [f"{model}/M-{mass}" for model in ("zprime", "graviton") for mass in (900, 2018)]
    paths += [f"years/M{mass}_{year}" for mass in (900, 2018) for year in ("UL17", "2018")]
    paths += [f"crab/M{mass}/tree_{job}" for mass in (900, 1200) for job in (1, 2)]
    for seed, path in enumerate(paths):
        write(tmp_path / f"{path}.parquet", events(10, 10 + seed, peak=90))
    rivals = hypotheses(z={"files": tmp_path / "zprime"}, g={"files": tmp_path / "graviton"})
    assert rivals == dict.fromkeys(["z_M-900", "z_M-2018", "g_M-900", "g_M-2018"], 10)
    years = hypotheses(
        a={"files": tmp_path / "years/*UL17*", "era": 2017}, b={"files": tmp_path / "years/*_2018*", "era": 2018}
    )
    assert years == {"M900": 20, "M2018": 20}
    assert hypotheses(c={"files": tmp_path / "crab/M*"}) == {"M900": 20, "M1200": 20}
    fileset = {f"X_M-{mass}": [tmp_path / f"zprime/M-{mass}.parquet"] for mass in (900, 2018)}
    with pytest.raises(InputError, match="several masses"):
        hypotheses(x={"fileset": fileset, "scan": False})


def test_a_new_fit_takes_the_old_limit_out_of_the_report_and_no_run_counts_twice(tmp_path):
    data = sample(tmp_path, "data", events(5000, 0), "data")
    result = run(search(data), output := tmp_path / "out")
    write_limits(output)
    assert "95%" in (output / "report.html").read_text()
    result.write_fit(output / "fit", "x", 2)
    assert "95%" not in (output / "report.html").read_text()
    assert not (output / "fit/limits.json").exists()
    with pytest.raises(InputError, match="given twice"):
        combine([result, run(search(data) | {"features": ["y"]}, tmp_path / "other")], tmp_path / "both")


def test_without_eras_the_categories_share_a_systematic_by_era(tmp_path):
    samples = sample(tmp_path, "data", events(30_000, 0), "data") | sample(
        tmp_path, "top", events(5000, 1), "background"
    )
    systematics = {"btag": {"rate": "5%", "per_era": True}}
    run(search(samples, name="early", categories=["up", "down"], systematics=systematics), tmp_path / "out")
    assert [name for name in parameters(workspace(tmp_path / "out/fit")) if "btag" in name] == ["btag_early"]


def test_signal_in_the_control_regions_is_fitted_at_its_true_strength(tmp_path):
    background, signal = events(200_000, 0), events(50_000, 1, tagged=0.6, corner=0.1, peak=100)
    samples = sample(tmp_path, "data", background, "data") | sample(tmp_path, "s", signal, "signal", scale=0.05)
    clean = run(search(samples, validation={"injection": "s"}), tmp_path / "clean")
    added = events(2500, 2, tagged=0.6, corner=0.1, peak=100)
    spoilt = {name: np.r_[values, added[name]] for name, values in background.items()}
    run(search(samples | sample(tmp_path, "data", spoilt, "data")), tmp_path / "spoilt")
    counts = clean.templates["signal"]["x"].values + 0.05 * histogram(rows(signal, in_signal_region(signal)))
    assert fitted(tmp_path / "spoilt/fit", [counts]).mu == pytest.approx(1, abs=0.2)
    summary = clean.summary()
    assert summary["injection"]["s"]["recovered"] == pytest.approx(1, abs=0.05)
    assert (
        summary["channels"]["channel"]["net_signals"]["s"] < 0.65 * summary["signal_regions"]["signal"]["signals"]["s"]
    )
    for region in summary["control_regions"].values():
        assert region["contamination"]["s"] > 3 * region["signals"]["s"] / region["data"]


def test_what_is_absorbed_beyond_the_signal_is_subtracted_in_both_forms(tmp_path):
    signal = events(20_000, 1, corner=0.1, peak=100)
    signal["x"] -= 50 * ~in_signal_region(signal)
    samples = sample(tmp_path, "data", events(50_000, 0), "data") | sample(tmp_path, "s", signal, "signal", scale=0.05)
    result = run(search(samples), tmp_path / "out")
    model = pyhf.Workspace(workspace(tmp_path / "out/fit")).model()
    start, binning = np.array(model.config.suggested_init()), result.binnings["x"]
    at = [
        model.expected_actualdata(np.where(np.arange(len(start)) == model.config.poi_index, mu, start)) for mu in (0, 1)
    ]
    net = (
        0.05 * histogram(rows(signal, in_signal_region(signal)))
        - result.prediction.responses["signal:s"].change(binning).values
    )
    assert net.min() < -10
    assert at[1] - at[0] == pytest.approx(net, abs=1e-6)
    with uproot.open(tmp_path / "out/fit/shapes.root") as file:
        assert file["channel/s"].values() - file["channel/s_absorbed"].values() == pytest.approx(net, abs=1e-6)
    assert "absorbed_sign rateParam channel s_absorbed -1" in (tmp_path / "out/fit/datacard.txt").read_text()


def test_each_signal_is_a_hypothesis_unless_joined(tmp_path):
    data = sample(tmp_path, "data", events(30_000, 0), "data")
    for mass in (60, 90, 120):
        write(tmp_path / f"scan/X_M-{mass}_Y-10.parquet", events(2000, mass, corner=1, peak=mass))
    scan = {"scan": {"files": str(tmp_path / "scan"), "role": "signal", "scan": True, "xsec": "2 fb"}}
    result = run(search(data | scan, luminosity="50/fb"), tmp_path / "out")
    found = limits(tmp_path / "out")
    assert not (tmp_path / "out/fit/workspace.json").exists()
    assert [(each.about.parameters, each.about.xsec) for each in found.values()] == [
        ({"M": m}, 0.002) for m in (60, 90, 120)
    ]
    alone = {"one": {"files": str(tmp_path / "scan/X_M-90_Y-10.parquet"), "role": "signal", "xsec": "2 fb"}}
    combine([run(search(data | alone, luminosity="50/fb"), tmp_path / "one")], tmp_path / "again")
    assert measure(tmp_path / "again").limit == pytest.approx(found["X_M-90_Y-10"].limit, rel=1e-3)
    assert result.summary()["channels"]["channel"]["net_signals"] == pytest.approx(dict.fromkeys(found, 100))


def test_a_region_of_ones_own_and_a_closure_on_simulation(tmp_path):
    simulated = events(100_000, 1)
    excess = np.r_[np.arange(100_000), np.flatnonzero(in_signal_region(simulated))[:1500]]
    samples = sample(tmp_path, "data", table := events(100_000, 0), "data")
    samples |= sample(tmp_path, "mc", rows(simulated, excess), "simulation")
    result = run(search(samples, validation={"regions": {"mine": {"nj": 8, "nb": 3}}}), tmp_path / "out")
    assert [closure.region for closure in result.estimate.closures] == ["mine", "the signal region in simulation"]
    yields = {check.region: check for check in result.validation.checks if check.kind == "yield"}
    counts = np.histogram2d(table["nj"], table["nb"], [[7, 8, 8.5], [2, 3, 4]])[0]
    expected = counts[0, 1] * counts[1, 0] / counts[0, 0]
    assert result.estimate.closures[0].prediction.total.value == pytest.approx(expected, rel=0.01)
    assert "mine" not in yields
    assert yields["the signal region in simulation"].size == pytest.approx(1500 / 5714, abs=0.08)
    assert result.passed is False
    assert result.total.error > 0.15 * result.total.value
    with pytest.raises(InputError, match="which is blind"):
        run(search(samples, validation={"regions": {"mine": {"nb": 3}}}), tmp_path / "out")


def test_a_scan_runs_in_the_order_of_its_numbers(tmp_path):
    for mass in (1100, 1400, 500, 900):
        write(tmp_path / f"x_M{mass}.root", toy_table(300, seed=mass))
    config = config_for(write(tmp_path / "data.root", toy_table()))
    config["samples"]["x"] = {"files": str(tmp_path / "x_M*.root"), "role": "signal", "scale": 1, "scan": True}
    result = run(config, tmp_path / "out")
    assert result.shown_signals == ("x_M500", "x_M1100", "x_M1400")
    assert any(remark.startswith("The prediction absorbs") for remark in result.remarks)
