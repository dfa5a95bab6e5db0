"""Each model under each recipe, forward and backward, against the unsharded reference."""

import itertools
import operator
import re

import pytest
import torch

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
    wasteful_bug_in,
    wide,
    with_neighbours,
    worked_around,
)
from rankwise import assert_parity
from rankwise.models import context, experts, slices
from rankwise.records.known_bugs import known_bugs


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
    bug = known_bugs().get(wasteful_bug_in(cell))
    if bug and bug.affects(torch.__version__):
        assert verdict.usage.excess == ("traffic",), str(verdict)
        assert re.search(bug.excess, str(verdict))
    else:
        assert verdict.usage.excess == (), str(verdict)


def layout_row(case, mesh, data_parallel, backend, dtype, is_default=False):
    marks = [pytest.mark.ranks(**mesh, timeout=900), *([] if is_default else [pytest.mark.periodic])]
    name = "-".join([case.__name__.rpartition(".")[2], *mesh, data_parallel, backend, dtype])
    return pytest.param(
        case, {"data_parallel": data_parallel, "backend": backend, "dtype": dtype}, id=name, marks=marks
    )


@pytest.mark.parametrize(
    ("case", "recipe"),
    [
        layout_row(slices, {"dp": 2, "tp": 2}, "fsdp2", "aot_eager", "float32", is_default=True),
        layout_row(slices, {"dp": 2, "tp": 2}, "ddp", "aot_eager", "bfloat16"),
        layout_row(slices, {"dp": 2, "tp": 3}, "fsdp1", "inductor", "float32"),
        layout_row(context, {"dp": 2, "cp": 2}, "fsdp2", "aot_eager", "float32", is_default=True),
        layout_row(context, {"cp": 4}, "fsdp2", "inductor", "bfloat16"),
        layout_row(experts, {"dp": 2, "ep": 2}, "fsdp2", "aot_eager", "float32", is_default=True),
        layout_row(experts, {"ep": 4}, "fsdp2", "inductor", "bfloat16"),
        layout_row(experts, {"replicate": 2, "dp": 2, "ep": 2}, "fsdp2", "aot_eager", "float32"),
    ],
)
def test_other_layouts(mesh, case, recipe):
    """Plain slices, context parallelism and expert parallelism, with recomputation and dynamic shapes."""
    if case is experts and torch.__version__ < "2.12":
        pytest.skip("FSDP2 has one mesh for all parameters in torch 2.11")
    hooks = {name: getattr(case, name, None) for name in ("parallelize", "shard_inputs")}
    verdict = assert_parity(case.build, case.inputs, mesh=mesh, **hooks, **recipe)
    assert (verdict.proof.dynamic_shapes, verdict.proof.recomputed, verdict.usage.excess) == ("proven", True, ())
    assert verdict.proof.tp_parameters == {slices: 6, context: 12, experts: 4}[case]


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
