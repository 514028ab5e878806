import numpy as np
import pytest

from coffea_abcdnn.core.errors import InputError
from coffea_abcdnn.core.regions import NO_CELL, Regions
from coffea_abcdnn.methods.abcd.refinement import RefinedGrid


@pytest.mark.parametrize("seed", range(5))
def test_cells_match_a_loop_over_events(seed):
    generator = np.random.default_rng(seed)
    edges = {name: np.sort(generator.choice(10, generator.integers(2, 5), replace=False)) for name in "abc"}
    table = {name: generator.integers(-1, 12, 200) for name in edges}
    regions = Regions.grid(edges)
    for row, cell in enumerate(regions.cells(table)):
        bins = tuple(sum(table[name][row] >= edge for edge in edges[name]) - 1 for name in edges)
        assert cell == NO_CELL if -1 in bins else regions.position(cell) == bins


def test_a_float32_value_on_an_edge_is_in_the_upper_bin_and_nan_is_in_none():
    regions = Regions.grid({"score": [0, 0.7]})
    assert regions.cells({"score": np.array([0.7, 0.69, np.nan], np.float32)}).tolist() == [1, 0, NO_CELL]


def test_signal_and_excluded_cells_are_never_control_regions():
    regions = Regions.grid({"a": [0, 1, 2], "b": [0, 1]}, {"window": {"a": 1}}, [{"a": 2, "b": 1}])
    assert (regions.signal, regions.control) == ({"window": (2, 3)}, (0, 1, 4))
    assert regions.holding_out(4).control == (0, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (({"a": [2, 1]},), "increasing"),
        (({"a": [1, 2]}, {"s": {"a": 3}}), r"lower edges \(1, 2\)"),
        (({"nj": [1, 2]}, {"s": {"njj": 2}}), "Did you mean 'nj'"),
        (({"a": [1, 2]}, {"s": {"a": 2}, "t": {"a": [1, 2]}}), "overlap"),
        (({"a": [1]},), "No control region"),
        (({"a": range(40), "b": range(40)},), "limit is 1000"),
    ],
)
def test_bad_grids_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        Regions.grid(*arguments)


def test_levels_follow_the_true_values_of_the_control_regions_alone():
    regions = Regions.grid({"nj": [4, 5], "nb": [1, 2]})
    rows = [(4, 1)] * 900 + [(4, 2)] * 900 + [(5, 1)] * 900 + [(6, 1)] * 600 + [(8, 1)] * 200 + [(20, 9)] * 5000
    levels = RefinedGrid.choose(regions, dict(zip(["nj", "nb"], np.array(rows).T, strict=True)))
    assert levels.fine.edges == {"nj": (4, 5, 6), "nb": (1, 2)}
    assert levels.positions[0].tolist() == [4, 5, 6.5]
    assert levels.parents.tolist() == [0, 1, 2, 3, 2, 3]
    assert levels.fine.signal == {"signal": (3, 5)}


def test_neighbours_are_the_nearest_control_cells_along_each_control():
    edges = {"mass": [0, 1, 2, 3], "tags": [0, 1, 2]}
    regions = Regions.grid(edges, {"window": {"mass": 1, "tags": 2}}, [{"mass": 1, "tags": 1}])
    found = [[regions.position(cell) for cell in cells] for cells in regions.neighbours("window")]
    assert found == [[(0, 2), (2, 2)], [(1, 0)]]
