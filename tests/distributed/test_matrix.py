"""Each model under each recipe, forward and backward, against the unsharded reference."""

import itertools
import operator

import pytest

from known import known_bug
from matrix import (
    AXES,
    DEFAULT,
    PAIRWISE,
    PARALLELISM,
    Cell,
    bugs_in,
    hooks_of,
    recipe_of,
    wide,
    with_neighbours,
    worked_around,
)
from rankwise import assert_parity


def as_test(cell, *marks):
    ranks = pytest.mark.ranks(**PARALLELISM[cell.parallelism][0], timeout=900)
    return pytest.param(
        cell, id="-".join(cell), marks=[ranks, *(known_bug(name, cell.dtype) for name in bugs_in(cell)), *marks]
    )


PERIODIC = [cell for cell in with_neighbours(PAIRWISE + wide()) if cell not in DEFAULT]


# The check's own code must stay out of what Dynamo traces.
@pytest.mark.filterwarnings("error:Dynamo does not know how to trace the builtin .sys._getframe")
@pytest.mark.parametrize("cell", [*map(as_test, DEFAULT), *(as_test(cell, pytest.mark.periodic) for cell in PERIODIC)])
def test_recipe(mesh, rank, cell):
    recipe = recipe_of(cell)
    verdict = assert_parity(**hooks_of(cell, rank), mesh=mesh, **recipe)
    assert verdict.proof.dynamic_shapes == ("off" if recipe["dynamic"] == "off" else "proven")
    assert verdict.usage.excess == (), str(verdict)


def possible_cells():
    return [cell for cell in itertools.starmap(Cell, itertools.product(*AXES.values())) if not cell.left_out]


def test_the_default_rows_cover_every_value_but_inductor():
    every_value = {(axis, value) for axis, values in AXES.items() for value in values}
    assert every_value - {item for cell in DEFAULT for item in cell._asdict().items()} == {("backend", "inductor")}
    assert not any(map(bugs_in, DEFAULT))


def test_the_pairwise_rows_cover_every_pair():
    def pairs(cells):
        return {pair for cell in cells for pair in itertools.combinations(enumerate(cell), 2)}

    assert pairs(map(worked_around, PAIRWISE)) == pairs(possible_cells())


def test_the_workarounds_leave_no_known_bug():
    assert not any(bugs_in(worked_around(cell)) for cell in possible_cells())


@pytest.mark.parametrize("model", ["llama", "bert"])
def test_a_default_row_passes_with_fsdp_tp_checkpointing_and_a_traced_backward(model):
    cells = [cell for cell in DEFAULT if cell.model == model and cell.parallelism == "fsdp_tp" and not bugs_in(cell)]
    assert any(cell.ac != "none" and cell.backend != "eager" for cell in cells)


@pytest.mark.parametrize("axes", ["model parallelism shapes", "model backend dtype"])
def test_the_wide_rows_cover_every_triple_of(axes):
    triple = operator.attrgetter(*axes.split())
    assert set(map(triple, PAIRWISE + wide())) == set(map(triple, possible_cells()))
