"""Splitting, searching and mixing, against brute force and symmetries."""

import itertools
import pickle
import subprocess
import sys

import awkward as ak
import numpy as np
import pytest
import vector
from coffea.nanoevents import NanoAODSchema, NanoEventsFactory
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial import cKDTree

from coffea_abcdnn import Hemispheres, InputError
from coffea_abcdnn.hemispheres import Library, write_events
from coffea_abcdnn.hemispheres.tree import Tree

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def random_jets(size, seed=0, counts=(4, 5, 6), dtype=np.float32):
    """Four tags an event. `serial` tells which jet is which."""
    rng = np.random.default_rng(seed)
    count = rng.choice(counts, size)
    total = count.sum()
    fields = {
        "pt": 30 + rng.exponential(50, total),
        "eta": rng.uniform(-2.4, 2.4, total),
        "phi": rng.uniform(-np.pi, np.pi, total),
        "mass": rng.uniform(2, 15, total),
    }
    flat = {name: values.astype(dtype) for name, values in fields.items()} | {"serial": np.arange(total)}
    jets = ak.unflatten(ak.zip(flat), count)
    return ak.with_field(jets, ak.local_index(jets) < 4, "b")


def split(jets, **options):
    return Hemispheres.from_jets(jets, jets.b, **options)


def flat(values):
    return ak.to_numpy(ak.flatten(values, axis=None))


def momentum(jets):
    pt = ak.values_astype(jets.pt, float)
    parts = (pt * np.cos(jets.phi), pt * np.sin(jets.phi), pt * np.sinh(jets.eta))
    energy = np.hypot(pt * np.cosh(jets.eta), jets.mass)
    return np.stack([ak.to_numpy(ak.sum(each, axis=-1)) for each in (*parts, energy)])


def donor_jets(events, jets, side):
    """The jets of each mixed event that came from its donor on this side."""
    owner = np.repeat(np.arange(len(jets)), ak.num(jets))
    source = ak.unflatten(owner[flat(events.Jet.serial)], ak.num(events.Jet))
    return events.Jet[source == events[f"donor{side + 1}"].event]


JETS = random_jets(1500)
ANGLES = st.one_of(st.floats(-np.pi, np.pi), st.sampled_from([0, np.pi, np.pi / 2, -np.pi / 2, 1.0]))


@quick
@given(st.lists(st.tuples(st.one_of(st.floats(1, 1000), st.just(50.0)), ANGLES), min_size=1, max_size=9))
def test_the_thrust_is_the_best_of_all_divisions(pairs):
    pt, phi = np.array(pairs).T
    jets = ak.Array([[{"pt": p, "eta": 0.0, "phi": f, "mass": 0.0, "b": True} for p, f in pairs]])
    table = split(jets, matching="published").table()[0]
    vectors = pt * np.exp(1j * phi)
    best = max(abs(vectors @ signs) for signs in itertools.product((1, -1), repeat=len(pt)))
    assert ak.sum(table.thrust) == pytest.approx(best, rel=1e-6)
    assert np.abs(pt * np.cos(phi - table.axis[0])).sum() == pytest.approx(best, rel=1e-6)
    assert ak.all(np.cos(table.Jet.phi - table.axis) > 0)
    assert ak.max(table.Jet.pt[0]) == pt.max()


@quick
@given(st.integers(0, 2**32), st.integers(1, 700), st.integers(1, 6), st.integers(1, 40), st.sampled_from([1, 3, 1000]))
def test_the_tree_equals_brute_force_with_ties_and_bans(seed, size, dimensions, k, levels):
    rng = np.random.default_rng(seed)
    points, queries = (rng.integers(levels, size=(n, dimensions)).astype(np.float32) for n in (size, 90))
    owners, banned = (rng.integers(60, size=shape).astype(np.uint32) for shape in ((size, 2), (90, 4)))
    found, squares = np.empty((90, k), np.int32), np.empty((90, k), np.float32)
    Tree(points, np.arange(size), owners).query(queries, banned, np.arange(90), found, squares)
    for query, ban, labels, distances in zip(queries, banned, found, squares, strict=True):
        allowed = np.flatnonzero((np.tile(owners, 2) != ban).all(axis=1))
        exact = np.square(points - query).sum(axis=1)
        best = allowed[np.argsort(exact[allowed], kind="stable")][:k]
        assert labels.tolist() == [*best, *[-1] * (k - len(best))]
        assert np.array_equal(distances[: len(best)], exact[best])


def test_a_large_tree_equals_scipys():
    points, rows = np.random.default_rng(0).normal(size=(70_000, 3)).astype(np.float32), np.arange(70_000)
    owners = np.stack([rows, rows], axis=1).astype(np.uint32)
    found, squares = np.empty((2000, 5), np.int32), np.empty((2000, 5), np.float32)
    Tree(points, rows, owners).query(points[:2000], owners[:2000], rows[:2000], found, squares)
    assert np.array_equal(found, cKDTree(points).query(points[:2000], 6)[1][:, 1:])


def test_published_donors_are_those_of_the_published_distance():
    jets = random_jets(1500, dtype=float)
    hemispheres = split(jets, matching="published")
    table = ak.flatten(hemispheres.table())
    px, py, pz, energy = momentum(table.Jet)
    turned = table.Jet.phi - table.axis
    values = np.stack(
        [
            np.sqrt(energy**2 - px**2 - py**2 - pz**2),
            *(ak.to_numpy(ak.sum(abs(table.Jet.pt * f(turned)), axis=1)) for f in (np.cos, np.sin)),
            abs(pz),
        ],
        axis=1,
    )
    category = ak.to_numpy(10 * ak.num(table.Jet) + ak.sum(table.Jet.b, axis=1))
    mixed, checked = hemispheres.mix([(4, 7)]), 0
    for row in range(600):
        (event, side), members = divmod(row, 2), np.flatnonzero(category == category[row])
        if category[row] and len(members) > 30:
            distances = np.sqrt((np.square(values[members] - values[row]) / values[members].var(axis=0)).sum(axis=1))
            ranked = [at for at in np.argsort(distances) if members[at] // 2 != event]
            if side and members[ranked[6]] // 2 == mixed.donor1.event[event]:
                continue
            donor, expected = mixed[f"donor{side + 1}"][event], ranked[(3, 6)[side]]
            assert donor.event == members[expected] // 2
            assert donor.distance == pytest.approx(distances[expected], rel=1e-3)
            checked += 1
    assert checked > 500


@pytest.mark.parametrize("options", [{}, {"matching": "published"}])
@pytest.mark.parametrize("boost", [False, True])
def test_mixing_commutes_with_a_rotation_and_with_a_flip(options, boost):
    jets = random_jets(800, 1, dtype=float)

    def moved(jets):
        return ak.with_field(ak.with_field(jets, jets.phi + 2.1, "phi"), -jets.eta, "eta")

    before, after = (
        moved(split(jets, **options).mix(boost=boost).Jet),
        split(moved(jets), **options).mix(boost=boost).Jet,
    )
    assert ak.array_equal(before.serial, after.serial)
    assert np.allclose(flat(before.eta), flat(after.eta), atol=1e-5)
    assert np.abs(np.exp(1j * flat(before.phi)) - np.exp(1j * flat(after.phi))).max() < 1e-5


def test_mixed_events_are_whole_hemispheres_of_two_other_events():
    hemispheres = split(JETS, weight=np.linspace(-1, 3, len(JETS)))
    events, table = hemispheres.mix("training"), hemispheres.table()
    assert ak.sum(events.weight) == pytest.approx(len(JETS))
    assert events.event.tolist() == 4 * list(range(len(JETS)))
    full = events[events.donor2.k > 0]
    assert ak.all((full.donor1.event != full.event) & (full.donor2.event != full.event))
    assert ak.all(full.donor1.event != full.donor2.event)
    assert ak.all(ak.sum(events.Jet.b, axis=1) >= 4)
    assert ak.mean(ak.num(events.Jet) == ak.num(JETS)[events.event]) > 0.95
    assert ak.all(events.Jet.pt[:, 1:] <= events.Jet.pt[:, :-1])
    assert ak.all(abs(events.Jet.phi) <= np.float32(np.pi))
    serial = flat(events.Jet.serial)
    for field in ("pt", "mass", "b"):
        assert np.array_equal(flat(events.Jet[field]), flat(JETS[field])[serial])
    assert np.array_equal(abs(flat(events.Jet.eta)), abs(flat(JETS.eta))[serial])
    whole = {tuple(each) for each in ak.flatten(table.Jet.serial).tolist()}
    for side in range(2):
        moved = donor_jets(full, JETS, side)
        assert {tuple(each) for each in moved.serial.tolist()} <= whole
        donor, recipient = momentum(moved), momentum(table.Jet[full.event, side])
        assert np.abs(np.angle((donor[0] + 1j * donor[1]) / (recipient[0] + 1j * recipient[1]))).max() < 1e-5
        assert (donor[2] * recipient[2] > 0).all()


def test_a_boost_meets_the_rapidity_or_is_left_out_and_keeps_the_acceptance():
    jets = ak.with_field(JETS, np.hypot(JETS.pt * np.cosh(JETS.eta), JETS.mass), "energy")
    hemispheres = split(jets)
    still, events = hemispheres.mix((3, 3)), hemispheres.mix((3, 3), boost=True)
    assert ak.max(abs(events.Jet.eta)) <= ak.max(abs(JETS.eta))
    assert np.allclose(
        flat(events.Jet.energy), flat(np.hypot(events.Jet.pt * np.cosh(events.Jet.eta), events.Jet.mass))
    )
    rest, donor, recipient = map(
        momentum, (*(donor_jets(e, JETS, 0) for e in (still, events)), hemispheres.table().Jet[:, 0])
    )
    met = np.isclose(donor[2] / donor[3], recipient[2] / recipient[3], atol=1e-5)
    assert 0.7 < met.mean() < 1
    assert np.array_equal(donor[:, ~met], rest[:, ~met])
    assert np.allclose(donor[3] ** 2 - donor[2] ** 2, rest[3] ** 2 - rest[2] ** 2, rtol=1e-4)


def test_chunks_their_order_and_shards_change_nothing(tmp_path):
    # Coarse values, so that many distances tie.
    jets = ak.with_field(ak.with_field(JETS, JETS.pt // 20 * 20, "pt"), JETS.eta // 1, "eta")
    ids = ak.zip({"run": np.ones(1500, int), "luminosityBlock": np.ones(1500, int), "event": 2**40 + np.arange(1500)})
    expected = split(jets, ids=ids).mix((2, 5))
    parts = [split(jets[a:b], ids=ids[a:b]) for a, b in ((700, 1500), (1, 1), (0, 1), (1, 700))]
    for rank, part in enumerate(parts):
        part.save(tmp_path / str(rank))
    library = Library.open(tmp_path / str(rank) for rank in range(4))
    joined = pickle.loads(pickle.dumps(Hemispheres.concatenate(parts))).mix((2, 5))
    sharded = ak.concatenate([Hemispheres.load(tmp_path / str(rank)).mix((2, 5), library=library) for rank in range(4)])
    for events in (joined, sharded):
        assert ak.array_equal(events[np.argsort(events.event)], expected, same_content_types=False)
    parts[3].save(tmp_path / "0")
    with pytest.raises(InputError, match="has changed"):
        parts[0].mix(library=library)


def test_parts_whose_records_have_different_names_and_types_join():
    parts = [split(ak.with_name(JETS[:700], "Jet")), split(ak.values_astype(JETS[700:], float))]
    assert ak.array_equal(Hemispheres.concatenate(parts).mix().Jet.pt, split(JETS).mix().Jet.pt, dtype_exact=False)


def test_copies_of_an_event_count_as_that_event():
    events = split(ak.concatenate([JETS[:400]] * 3)).mix("training")
    events = events[events.donor2.k > 0]
    own, first, second = (each.event % 400 for each in (events, events.donor1, events.donor2))
    assert ak.all((own != first) & (own != second) & (first != second))
    # Shifted jets are another content, but the event numbers still tell.
    ids = {"run": np.ones(1500), "luminosityBlock": np.ones(1500), "event": np.arange(1, 1501)}
    shifted = split(ak.with_field(JETS, JETS.pt * 1.001, "pt"), ids=ids).mix((1, 1), library=split(JETS, ids=ids))
    assert ak.all(shifted.donor1.event != shifted.event)


def test_recipients_of_another_sample_take_only_the_librarys_jets():
    other = random_jets(200, 5)
    events = split(other, carry={"met": np.arange(200.0)}).mix([(1, 1), (2, 1)], library=split(JETS))
    assert np.array_equal(flat(events.Jet.pt), flat(JETS.pt)[flat(events.Jet.serial)])
    assert events.met.tolist() == events.event.tolist()
    # Row numbers are no identity: recipient 7 may take the library's event 7.
    twin = ak.with_field(JETS[:200], JETS.pt[:200] * 1.001, "pt")
    assert ak.mean(split(twin).mix((1, 1), library=split(JETS)).donor1.event == np.arange(200)) > 0.9


def test_events_with_few_jets_stay_in_the_sample():
    jets = random_jets(900, 2, counts=(0, 1, 2, 3))
    events = split(jets).mix((2, 3), boost=True)
    assert ak.array_equal(ak.num(events.Jet), ak.num(jets))
    assert ak.all(events.donor1.k == np.where(ak.num(jets) > 0, 2, 0))
    assert ak.all(events.donor2.k[ak.num(jets) == 1] == 0)
    assert ak.num(split(random_jets(30, counts=(0,))).mix().Jet).tolist() == [0] * 120
    assert len(split(jets[:0]).mix()) == len(split(jets[:0]).mix(library=split(JETS))) == 0


@pytest.mark.parametrize("seed", range(12))
def test_in_a_small_library_every_event_is_mixed_and_keeps_four_tags(seed):
    events = split(random_jets(15 + 5 * seed, seed, counts=(4, 4, 4, 5, 9))).mix()
    assert len(events) == 4 * (15 + 5 * seed)
    assert ak.all(ak.sum(events.Jet.b, axis=1) >= 4)
    assert ak.all(events.donor1.event != events.event)
    assert ak.all(
        (events.donor2.k == 0) | ((events.donor2.event != events.event) & (events.donor2.event != events.donor1.event))
    )


def test_own_variables_see_each_hemisphere_in_its_own_frame():
    def leading(jets):
        assert np.abs(momentum(jets)[1]).max() < 1e-3
        assert (momentum(jets)[2] >= 0).all()
        assert ak.array_equal(jets.tagged, jets.b)
        return jets.pt[:, 0]

    def gap(events):
        return np.median(flat(abs(events.Jet.pt[:, 0] - ak.max(JETS.pt, axis=1))))

    assert gap(split(JETS, variables=[leading]).mix((1, 1))) < 0.1 * gap(split(JETS).mix((1, 1)))


def test_energies_cartesian_vectors_and_nested_fields():
    wide = random_jets(300, dtype=float)
    expected = split(wide).mix((1, 2)).Jet
    energy = np.hypot(wide.pt * np.cosh(wide.eta), wide.mass)
    with_energy = ak.with_field(ak.without_field(wide, "mass"), energy, "energy")
    assert ak.array_equal(split(with_energy).mix((1, 2)).Jet.serial, expected.serial)
    parts = {"px": wide.pt * np.cos(wide.phi), "py": wide.pt * np.sin(wide.phi), "pz": wide.pt * np.sinh(wide.eta)}
    mixed = split(vector.zip({**parts, "E": energy, "b": wide.b, "serial": wide.serial})).mix((1, 2)).Jet
    assert np.allclose(flat(mixed.px), flat(expected.pt * np.cos(expected.phi)), atol=1e-3)
    both = split(ak.with_field(wide, parts["px"], "px")).mix((1, 2)).Jet
    assert np.allclose(flat(both.px), flat(mixed.px), atol=1e-3)
    nested = ak.with_field(
        ak.with_field(wide, ak.singletons(wide.serial, axis=1), "list"), ak.mask(wide.pt, wide.b), "some"
    )
    mixed = Hemispheres.from_state(split(nested).state()).mix((1, 2)).Jet
    assert ak.array_equal(mixed.list[:, :, 0], expected.serial)
    assert ak.array_equal(ak.is_none(mixed.some, axis=1), ~expected.b)


class Quiet(NanoAODSchema):
    warn_missing_crossrefs = False


@pytest.mark.parametrize("suffix", ["root", "parquet"])
def test_nanoevents_opens_written_events_and_mixes_them_with_their_methods(tmp_path, suffix):
    events, path = split(JETS).mix((1, 2)), str(tmp_path / f"mixed events.{suffix}")
    write_events(path, events)
    opener = NanoEventsFactory.from_root if suffix == "root" else NanoEventsFactory.from_parquet
    read = opener({path: "Events"} if suffix == "root" else path, schemaclass=Quiet).events()
    for field in (("Jet", "phi"), ("Jet", "serial"), ("donor2", "event"), ("weight",), ("distance",)):
        assert read[field].tolist() == events[field].tolist()
    Hemispheres.from_jets(read.Jet, read.Jet.b, ids=read).save(tmp_path / "library")
    again = Hemispheres.load(tmp_path / "library").mix((1, 1))
    px, py, pz, energy = momentum(again.Jet[:, :2])
    assert np.allclose((again.Jet[:, 0] + again.Jet[:, 1]).mass, np.sqrt(energy**2 - px**2 - py**2 - pz**2), rtol=0.01)


@pytest.mark.filterwarnings("ignore:Missing cross-reference")
def test_real_nanoaod_and_delphes_jets_keep_their_fields(shared):
    from coffea.nanoevents import DelphesSchema

    for file, tree, schema in (
        ("public/nano_tt_v15.root", "Events", NanoAODSchema),
        ("delphes_tt.root", "Delphes", DelphesSchema),
    ):
        jets = NanoEventsFactory.from_root({str(shared / "data" / file): tree}, schemaclass=schema).events().Jet
        mixed = Hemispheres.from_state(Hemispheres.from_jets(jets, jets.pt > 60).state()).mix((1, 2)).Jet
        assert {name for name in jets.fields if not name.endswith("IdxG")} <= set(mixed.fields)
        pairs = mixed[ak.num(mixed) > 1]
        assert ak.all(pairs[:, 0].delta_r(pairs[:, 1]) > 0)
    assert ak.array_equal(mixed.Phi, mixed.phi)


def spoiled(field, value):
    return ak.with_field(JETS, ak.where(JETS.serial == 7, value, JETS[field]), field)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: split(spoiled("pt", np.nan)), "pt is NaN"),
        (lambda: split(spoiled("pt", -999)), "negative pt"),
        (lambda: split(spoiled("eta", -999)), "padding"),
        (lambda: split(ak.without_field(JETS, "mass")), "mass or energy"),
        (lambda: split(ak.pad_none(JETS, 6)), "None"),
        (lambda: split(ak.mask(JETS, ak.num(JETS) > 4)), "None"),
        (lambda: split(ak.flatten(JETS)), "list of records"),
        (lambda: split(random_jets(1, counts=(256,))), "limit is 255"),
        (lambda: Hemispheres.from_jets(JETS, JETS.pt), "Cut on the score"),
        (lambda: Hemispheres.from_jets(JETS, JETS.b[:, :4]), "for each jet"),
        (lambda: split(JETS, weight=[1.0]), "1 rows"),
        (lambda: split(JETS, ids={"event": np.arange(1500)}), "needs the fields"),
        (lambda: split(JETS, carry={"weight": np.ones(1500)}), "cannot be carried"),
        (lambda: split(JETS, matching="publishd"), "Did you mean 'published'"),
        (lambda: split(JETS, variables=["thrus"]), "Did you mean 'thrust'"),
        (lambda: split(JETS, variables=[lambda jets: jets.pt]), "one number each"),
        (lambda: split(JETS).mix("test"), "no set"),
        (lambda: split(JETS).mix([(0, 1)]), "from 1"),
        (lambda: split(JETS).mix([(1, 257)]), "at most 256"),
        (lambda: split(JETS).mix([(1.5, 1)]), "whole numbers"),
        (lambda: split(JETS).mix([]), "whole numbers"),
        (lambda: split(JETS[:10]).mix(), "10 events: too few"),
        (lambda: split(JETS[[0] * 50]).mix(), "too small"),
        (lambda: split(JETS).mix(library=split(JETS, matching="published")), "different matchings"),
        (lambda: split(JETS).mix(library=JETS), "must be Hemispheres"),
        (lambda: Hemispheres.concatenate([split(JETS), split(ak.without_field(JETS, "serial"))]), "'serial'"),
        (lambda: Hemispheres.load(__file__), "damaged"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_mixing_does_not_import_torch():
    code = "import sys, coffea_abcdnn.methods.mixing.run; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_scorers_targets_are_met(shared, monkeypatch):
    monkeypatch.syspath_prepend(shared / "closure")
    import fourb

    for recipients, most_bias, most_survival in ((None, 0.029, 0.65), (fourb.read("qcd_3tag"), 0.035, 0.17)):
        bias, survival = fourb.measure(recipients)
        assert bias <= most_bias
        assert survival <= most_survival
