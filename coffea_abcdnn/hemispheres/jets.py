"""Between a user's awkward arrays and the flat arrays of the compiled code."""

from collections.abc import Sequence
from typing import Any

import awkward as ak
import numpy as np

from coffea_abcdnn.core.columns import Array
from coffea_abcdnn.core.errors import InputError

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
    "with_fields",
]

MAX_JETS = 255
_MAX_ETA = 100.0
_OTHER_COORDINATES = frozenset({"px", "py", "pz", "x", "y", "z", "t", "rho", "tau", "theta"})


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
    """Jets in pt, eta and phi. Other coordinates, and NanoEvents' indices into a chunk, would not survive a move."""
    fields = {name: flat[name] for name in flat.fields if not name.endswith("IdxG")}
    if "pt" not in fields or "eta" not in fields:
        fields = {name: values for name, values in fields.items() if name not in _OTHER_COORDINATES}
    for name in ("pt", "eta", "phi", "energy" if "energy" in fields and "mass" not in fields else "mass"):
        if name not in fields and not hasattr(flat, name):
            raise InputError(f"Jets need pt, eta, phi, and mass or energy. These have {', '.join(flat.fields)}.")
        values = numbers(fields[name] if name in fields else getattr(flat, name), f"The jets' {name}")
        if name == "pt" and (values < 0).any():
            raise InputError("Some jets have a negative pt. Remove padding, such as -999, first.")
        if name == "eta" and (np.abs(values) > _MAX_ETA).any():
            raise InputError(f"Some jets have |eta| above {_MAX_ETA:g}. Remove padding, such as -999, first.")
        fields[name] = values if values.dtype in (np.float32, np.float64) else values.astype(np.float64)
    name = flat.layout.purelist_parameter("__record__")
    return ak.materialize(ak.zip(fields, depth_limit=1, with_name=name, behavior=flat.behavior))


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
    if "mass" in flat.fields:
        return np.asarray(flat["mass"])
    pt, eta, energy = (np.asarray(flat[name], np.float64) for name in ("pt", "eta", "energy"))
    return np.asarray(np.sqrt((energy**2 - (pt * np.cosh(eta)) ** 2).clip(min=0)))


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
    return _like(flat, {name: replaced.get(name.lower(), flat[name]) for name in flat.fields})


def concatenate(parts: Sequence[ak.Array]) -> ak.Array:
    """Field by field, under the first part's name: records of different names would make a union."""
    return _like(parts[0], {name: ak.concatenate([part[name] for part in parts]) for name in parts[0].fields})


def shared_with(flat: ak.Array, other: ak.Array) -> ak.Array:
    """Only the fields that `other` has too, still with the methods that selecting fields would drop."""
    return _like(flat, {name: flat[name] for name in other.fields if name in flat.fields})


def _like(flat: ak.Array, fields: dict[str, Any]) -> ak.Array:
    return ak.zip(fields, depth_limit=1, with_name=flat.layout.parameter("__record__"), behavior=flat.behavior)


def jagged(flat: ak.Array, offsets: Array) -> ak.Array:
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
