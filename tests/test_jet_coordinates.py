"""Jets in each of vector's coordinate systems mix as they do in pt, eta, phi and mass."""

import itertools
import pickle

import awkward as ak
import numpy as np
import pytest
import vector
from coffea.nanoevents.methods import vector as coffea_vector
from test_hemispheres import flat, random_jets

from coffea_abcdnn import Hemispheres, InputError

POLAR = random_jets(150, dtype=np.float64)
VECTORS = vector.zip({name: POLAR[name] for name in ("pt", "eta", "phi", "mass")})
SPATIAL = itertools.product(("pt phi", "rho phi", "px py", "x y"), ("eta", "pz", "z", "theta"))
FOURTH = itertools.cycle(("m", "M", "mass", "tau", "E", "e", "energy", "t"))
SYSTEMS = [f"{transverse} {longitudinal} {next(FOURTH)}" for transverse, longitudinal in SPATIAL]


def mixed(jets):
    """Through a pickle, as on the way to a worker. The boost changes the energies too."""
    return pickle.loads(pickle.dumps(Hemispheres.from_jets(jets, POLAR.b))).mix((1, 2), boost=True).Jet


def assert_mixes_alike(system, **options):
    found = mixed(ak.zip({name: getattr(VECTORS, name) for name in system.split()}, **options))
    expected = mixed(VECTORS)
    for name in [*system.split(), "pt", "eta", "phi"]:
        np.testing.assert_allclose(flat(getattr(found, name)), flat(getattr(expected, name)), atol=1e-4, err_msg=name)
    if options:
        np.testing.assert_allclose(*((each[:, 0] + each[:, 1]).mass for each in (found, expected)), rtol=1e-5)


@pytest.mark.parametrize("system", SYSTEMS)
def test_plain_records_and_vectors(system):
    assert_mixes_alike(system)
    assert_mixes_alike(system, with_name="Momentum4D", behavior=VECTORS.behavior)


def test_other_kinds_of_vector():
    assert_mixes_alike("x y z t", with_name="Vector4D", behavior=VECTORS.behavior)
    assert_mixes_alike("x y z t", with_name="LorentzVector", behavior=coffea_vector.behavior)


def test_a_field_that_only_shares_a_coordinates_name_is_left_alone():
    jets = mixed(ak.with_field(ak.with_field(POLAR, POLAR.serial / 2, "z"), POLAR.serial / 3, "t"))
    np.testing.assert_array_equal(flat(jets.z), flat(jets.serial / 2))
    np.testing.assert_array_equal(flat(jets.t), flat(jets.serial / 3))


def test_a_jet_along_the_beam_is_named():
    zero = ak.zeros_like(POLAR.pt)
    with pytest.raises(InputError, match="Remove padding"):
        mixed(ak.zip({"px": zero, "py": zero, "pz": zero, "E": zero}))
