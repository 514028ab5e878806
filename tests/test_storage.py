import dataclasses
import json
import pickle
import pkgutil

import awkward as ak
import numpy as np
import pytest
import safetensors.numpy
import uproot
from coffea.nanoevents import NanoEventsFactory
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from coffea_abcdnn import InputError, Regions, storage
from coffea_abcdnn.core.digest import digest
from coffea_abcdnn.storage import objects, schema

PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | arrays.arrays(st.sampled_from(["f4", "f8", "i2", "u8", "?"]), arrays.array_shapes(min_dims=0, min_side=0)),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.integers(), inner),
    max_leaves=8,
)


@given(PLAIN)
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
def test_plain_data_survives(tmp_path_factory, value):
    storage.save(path := tmp_path_factory.getbasetemp() / "thing", value, "thing")
    for loaded in (storage.load(path, "thing"), storage.loads(storage.dumps(value, "thing"), "thing")):
        np.testing.assert_equal(loaded, value)
        assert digest(loaded) == digest(value)


def test_dataclasses_survive_and_shared_arrays_are_stored_once():
    regions, big = Regions.grid({"a": [1, 2], "b": [0, 1]}), np.arange(10_000.0)
    content = storage.dumps([regions, big, big], "thing")
    assert storage.loads(content, "thing")[0] == regions
    assert len(content) < 1.1 * big.nbytes


def test_every_damaged_byte_and_every_cut_is_refused(tmp_path):
    content = storage.dumps({"a": np.arange(3.0), "b": 1.5}, "model")
    flipped = [content[:i] + bytes([content[i] ^ 1]) + content[i + 1 :] for i in range(len(content))]
    for damaged in [*flipped, *(content[:i] for i in range(len(content))), pickle.dumps(print)]:
        with pytest.raises(InputError, match=r"damaged|newer"):
            storage.loads(damaged, "model")
        (tmp_path / "model").write_bytes(damaged)
        with pytest.raises(InputError, match=r"damaged|newer"):
            storage.load(tmp_path / "model", "model")


def test_another_kind_and_a_newer_version_are_refused(monkeypatch):
    with pytest.raises(InputError, match="not a saved model"):
        storage.loads(storage.dumps(1, "library"), "model")
    monkeypatch.setattr(objects, "FORMAT_VERSION", 3)
    with pytest.raises(InputError, match=r"version 3.*Upgrade"):
        storage.loads(storage.dumps(1, "model"), "model")


def crafted(version, value):
    header = {"format": "model", "format_version": version, "value": value}
    tensors = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    return safetensors.numpy.save(tensors | {"checksum": objects._checksum(tensors)})


def test_loading_builds_only_the_schemas_records():
    """Each of these classes could be built from no arguments, were a file allowed to name it."""
    assert storage.loads(crafted(2, ["record", "yield", {"value": 3.0}]), "model").value == 3
    for module, name in [("pathlib", "Path"), ("coffea_abcdnn.hemispheres.matching", "Matching")]:
        with pytest.raises(InputError, match="damaged"):
            storage.loads(crafted(1, ["class", module, name, {}]), "model")
        with pytest.raises(InputError, match="another package"):
            storage.loads(crafted(2, ["record", f"{module}:{name}", {}]), "model")


@pytest.mark.parametrize("record", schema.records().values(), ids=schema.records())
def test_the_schema_has_every_field_of_its_classes(record):
    cls = pkgutil.resolve_name(record.home)
    code = {"function"} if record.tag == "derived" else set()
    assert sorted(record.attributes.values()) == sorted({field.name for field in dataclasses.fields(cls)} - code)
    assert schema.record_of(cls) is record


def test_a_file_names_no_module_or_class():
    content = storage.dumps(Regions.grid({"a": [1, 2], "b": [0, 1]}), "thing")
    assert b'"regions"' in content
    assert b"coffea_abcdnn" not in content
    assert b"Regions" not in content


@pytest.mark.parametrize("remote", [False, True])
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, remote):
    folder = f"memory://{tmp_path}" if remote else str(tmp_path)
    storage.write_bytes(f"{folder}/file", b"old")

    def tables():
        yield {"x": np.arange(3)}
        raise KeyboardInterrupt

    for writer in (storage.write_root, storage.write_parquet):
        with pytest.raises(KeyboardInterrupt):
            writer(f"{folder}/file", tables())
    system, path = storage.filesystem(folder)
    assert len(system.ls(path)) == 1
    assert storage.read_bytes(f"{folder}/file") == b"old"


@pytest.mark.filterwarnings("ignore:Missing cross-reference")
@pytest.mark.parametrize("suffix", ["root", "parquet"])
def test_nanoevents_opens_what_we_write(tmp_path, suffix):
    jets = ak.zip({name: [[30.0, 20.0], [], [50.0]] for name in ("pt", "eta", "phi", "mass")})
    numbers = {name: np.arange(3, dtype="u8") + 2**33 for name in ("run", "luminosityBlock", "event")}
    path, table = tmp_path / f"a b:c.{suffix}", numbers | {"Jet": jets}
    if suffix == "root":
        storage.write_root(path, [table, table])
        with uproot.open({path: None}) as file:
            events = NanoEventsFactory.from_root(file, treepath="Events", mode="eager").events()
    else:
        storage.write_parquet(path, [table, table])
        events = NanoEventsFactory.from_parquet(str(path), mode="eager").events()
    assert events.Jet.pt.tolist() == 2 * jets.pt.tolist()
    assert events.event.tolist() == 2 * numbers["event"].tolist()


@given(st.text(), st.text())
@settings(max_examples=100, derandomize=True, database=None)
def test_file_names_stay_inside_their_folder_and_apart(first, second):
    name = storage.file_name(first)
    assert name.isascii()
    assert not name.startswith(".")
    assert not set(name) & set("/\\ \0")
    assert (name == storage.file_name(second)) == (first == second)


@pytest.mark.parametrize("ends", [(0, 255), (0, 256), (-128, 127), (-1, 128), (-129, 0), (-(2**63), 2**63 - 1)])
def test_integers_are_stored_narrow_and_come_back_as_they_were(ends):
    values = np.resize(np.array(ends, np.int64), 1000)
    first, second = storage.loads(content := storage.dumps([values, values], "result"), "result")
    np.testing.assert_array_equal(first, values, strict=True)
    assert first is second
    assert len(content) < 2500 or ends[1] > 2**32
