"""Between a user's awkward arrays and the flat arrays of the compiled code."""

from collections.abc import Sequence
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.hemispheres import coordinates

__all__ = [
    "MAX_JETS",
    "concatenate",
    "events",
    "flatten",
    "jagged",
    "masses",
    "numbers",
    "pack",
    "shared_with",
    "take",
    "unpack",
    "with_coordinates_updated",
    "with_fields",
]

MAX_JETS = 255
_MAX_ETA = 100.0
_GIVEN = "given_coordinates"  # a parameter of the records: those of x, y and z that are momenta


def flatten(jets: ak.Array, tagged: ak.Array) -> tuple[Array, ak.Array, Array]:
    """Check a user's jets. Returns the events' offsets, the flat jets and the flat tags."""
    jets, tagged = (ak.Array(each, behavior=getattr(each, "behavior", None)) for each in (jets, tagged))
    if not jets.fields or jets.ndim != 2:
        raise InputError(f"Jets are a list of records for each event, as events.Jet is, not {jets.type}.")
    counts = numbers(ak.num(jets), "The list of jets")
    if (most := counts.max(initial=0)) > MAX_JETS:
        raise InputError(f"An event has {most} jets; the limit is {MAX_JETS}.")
    if tagged.ndim != 2 or not np.array_equal(numbers(ak.num(tagged), "The list of tags"), counts):
        raise InputError("The tags need one true or false for each jet, as `jets.btag > 0.7` gives.")
    tags = numbers(ak.flatten(tagged), "The tag")
    if not ((tags == 0) | (tags == 1)).all():
        raise InputError("The tags must be true or false. Cut on the score, as in `jets.btag > 0.7`.")
    return np.concatenate([[0], np.cumsum(counts)]), _polar(ak.flatten(jets)), tags.astype(bool)


def _polar(flat: ak.Array) -> ak.Array:
    """The jets with the fields pt, eta and phi, and without NanoEvents' indices, which would not survive a move."""
    fields = {name: flat[name] for name in flat.fields if not name.endswith("IdxG")}
    known = {*fields, *(name for name in ("pt", "eta", "phi", "mass") if hasattr(flat, name))}
    spatial = coordinates.spatial_coordinates(fields) or coordinates.spatial_coordinates(known)
    fourth = coordinates.fourth_coordinate(fields) or coordinates.fourth_coordinate(known)
    if spatial is None or fourth is None:
        raise InputError(
            "Jets need pt, eta, phi, and mass or energy, or other coordinates of a four-vector, such as px, py, pz "
            f"and E. These have {', '.join(flat.fields)}."
        )

    def read(name: str) -> Array:
        values = numbers(fields[name] if name in fields else getattr(flat, name), f"The jets' {name}")
        return values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)

    polar = coordinates.to_polar({name: read(name) for name in spatial})
    if (polar["pt"] < 0).any():
        raise InputError("Some jets have a negative pt. Remove padding, such as -999, first.")
    if not (np.abs(polar["eta"]) <= _MAX_ETA).all():
        raise InputError(f"Some jets have |eta| above {_MAX_ETA:g}. Remove padding, such as -999, first.")
    fields[fourth] = read(fourth)
    record, given = (flat.layout.purelist_parameter(name) for name in ("__record__", _GIVEN))
    if record is not None and _is_vector(flat) and set(spatial) != set(polar):
        # A vector has one set of coordinates, and computes the others.
        fields = {name: each for name, each in fields.items() if name not in spatial}
        record = "Momentum4D" if record == "Vector4D" else record
    given = given or [name for name in spatial if name in ("x", "y", "z") and name in fields]
    parameters = {_GIVEN: given} if given else None
    jets = ak.zip(fields | polar, depth_limit=1, with_name=record, parameters=parameters, behavior=flat.behavior)
    return ak.materialize(jets)


def _is_vector(flat: ak.Array) -> bool:
    return hasattr(type(flat), "to_xyzt")


def numbers(values: Any, what: str) -> Array:
    """A flat column as a numpy array of finite numbers."""
    try:
        array: Array = np.ma.filled(ak.to_numpy(values, allow_missing=False))
    except ValueError as error:
        raise InputError(f"{what} is missing (None) in places, or is not one number each.") from error
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"{what} must be one number each, not {array.dtype} of shape {array.shape}.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise InputError(f"{what} is NaN or infinite in {(~np.isfinite(array)).sum()} places.")
    return np.ascontiguousarray(array)


def masses(flat: ak.Array) -> Array:
    """Each jet's mass: as given, or √(E² − p²)."""
    name = coordinates.fourth_coordinate(flat.fields)
    if name in coordinates.MASSES:
        return np.asarray(flat[name])
    pt, eta, energy = (np.asarray(flat[each], np.float64) for each in ("pt", "eta", name))
    return np.asarray(np.sqrt((energy**2 - (pt * np.cosh(eta)) ** 2).clip(min=0)))


def with_coordinates_updated(flat: ak.Array) -> ak.Array:
    """Moved jets, with any further coordinates that they hold made to agree with their pt, eta and phi."""
    names = [
        name for name in ("px", "py", "pz", "theta", *(flat.layout.parameter(_GIVEN) or ())) if name in flat.fields
    ]
    if not names:
        return flat
    pt, eta, phi = (np.asarray(flat[name]) for name in ("pt", "eta", "phi"))
    return with_fields(flat, **{name: coordinates.DERIVED[name](pt, eta, phi) for name in names})


def take(flat: ak.Array, rows: Array, **replaced: Array) -> ak.Array:
    """Rows of a flat record array, with new values for some of its fields."""
    fields = {}
    for name in flat.fields:
        if name.lower() in replaced:  # Delphes has both Eta and eta
            fields[name] = replaced[name.lower()]
        elif isinstance(column := flat.layout.content(name), ak.contents.NumpyArray):
            fields[name] = np.take(column.data, rows, axis=0)
        else:
            fields[name] = ak.to_packed(flat[name][rows])
    return _like(flat, fields)


def with_fields(flat: ak.Array, **replaced: Array) -> ak.Array:
    """Flat jets with new values for some of their fields, which are named in lower case."""
    return _like(flat, {name: replaced.get(name.lower(), flat[name]) for name in flat.fields})


def concatenate(parts: Sequence[ak.Array]) -> ak.Array:
    """Field by field, under the first part's name: records of different names would make a union."""
    return _like(parts[0], {name: ak.concatenate([part[name] for part in parts]) for name in parts[0].fields})


def shared_with(flat: ak.Array, other: ak.Array) -> ak.Array:
    """Only the fields that `other` has too, still with the methods that selecting fields would drop."""
    return _like(flat, {name: flat[name] for name in other.fields if name in flat.fields})


def _like(flat: ak.Array, fields: dict[str, Any]) -> ak.Array:
    return ak.zip(fields, depth_limit=1, parameters=flat.layout.parameters, behavior=flat.behavior)


def jagged(flat: ak.Array, offsets: Array) -> ak.Array:
    """The `flat` rows as lists that start at the `offsets`."""
    return ak.Array(ak.contents.ListOffsetArray(ak.index.Index64(offsets), flat.layout), behavior=flat.behavior)


def pack(array: ak.Array) -> tuple[str, int, dict[str, Array]]:
    """An awkward array as plain data."""
    form, length, buffers = ak.to_buffers(ak.to_packed(array))
    return form.to_json(), length, buffers


def unpack(form: str, length: int, buffers: dict[str, Array]) -> ak.Array:
    """Undo `pack`. Methods are code and are not stored, so records get those of vector or coffea by their name."""
    array = ak.from_buffers(form, length, buffers)
    if '"__record__"' not in form:
        return array
    from coffea.nanoevents.methods import delphes, nanoaod
    from vector.backends.awkward import behavior

    return ak.Array(array, behavior={**behavior, **(delphes if "PT" in array.fields else nanoaod).behavior})


def events(fields: dict[str, Any]) -> ak.Array:
    """Events with these fields, and the methods of their jets."""
    return ak.zip(fields, depth_limit=1, behavior=fields["Jet"].behavior)
