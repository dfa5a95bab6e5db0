"""Each model under each recipe, forward and backward, against the unsharded reference."""

import itertools
import operator

import pytest
import torch

from known import known_bug
from matrix import AXES, PAIRWISE, PARALLELISM, SHAPES, Cell, wide
from rankwise import assert_parity
from rankwise.models import bert, llama, mlp, moco

MODELS = {
    "mlp": (mlp, lambda batch, length: torch.randn(batch * length, mlp.WIDTH, requires_grad=True)),
    "llama": (llama, lambda batch, length: torch.randint(llama.VOCABULARY, (batch, length))),
    "bert": (bert, bert.batch),
    "moco": (moco, lambda batch, length: tuple(torch.randn(2, length, moco.FEATURES))),
}


def bugs_in(cell):
    """The known bugs that a cell meets, in the order in which it meets them. It fails with the first that applies."""
    if "tp" not in cell.parallelism:
        return []
    traces_backward, is_llama = cell.backend != "eager", cell.model == "llama"
    hooks_compile_alone = cell.scope == "model" and cell.parallelism != "tp"
    meets = {
        "masked-partial-input": is_llama and hooks_compile_alone,
        "tp-symbolic-sequence": cell.model != "mlp" and traces_backward and cell.shapes == "on",
        "checkpointed-randomness": is_llama and traces_backward and cell.ac != "none" and cell.scope != "inner",
    }
    names = [name for name, met in meets.items() if met]
    # With automatic dynamic shapes, the first call is static.
    if cell.model != "mlp" and traces_backward and cell.shapes in ("auto", "ragged"):
        names.append("tp-symbolic-sequence")
    return [known_bug(name, cell.dtype) for name in names]


def as_test(cell, *marks):
    ranks = pytest.mark.ranks(**PARALLELISM[cell.parallelism][0], timeout=900)
    return pytest.param(cell, id="-".join(cell), marks=[ranks, *bugs_in(cell), *marks])


@pytest.mark.parametrize("cell", [*map(as_test, PAIRWISE), *(as_test(cell, pytest.mark.periodic) for cell in wide())])
def test_recipe(mesh, rank, cell):
    model, make_call = MODELS[cell.model]
    axes, data_parallel = PARALLELISM[cell.parallelism]
    dynamic, sizes = SHAPES[cell.shapes]
    extra = rank // axes.get("tp", 1) if cell.shapes == "ragged" else 0
    verdict = assert_parity(
        model.build,
        lambda: [make_call(batch, length + extra) for batch, length in sizes],
        mesh=mesh,
        tp_plan=model.TP_PLAN if "tp" in axes else None,
        parallelize=getattr(model, "parallelize", None) if "tp" in axes else None,
        loss=getattr(model, "loss", None),
        data_parallel=data_parallel,
        ac=cell.ac,
        compile_scope=cell.scope,
        dynamic=dynamic,
        backend=cell.backend,
        dtype=cell.dtype,
    )
    assert verdict.proof.dynamic_shapes == ("off" if dynamic == "off" else "proven")


def possible_cells():
    return [cell for cell in itertools.starmap(Cell, itertools.product(*AXES.values())) if not cell.left_out]


def test_the_default_rows_cover_every_pair():
    def pairs(cells):
        return {pair for cell in cells for pair in itertools.combinations(enumerate(cell), 2)}

    assert pairs(PAIRWISE) == pairs(possible_cells())


@pytest.mark.parametrize("axes", ["model parallelism shapes", "model backend dtype"])
def test_the_wide_rows_cover_every_triple_of(axes):
    triple = operator.attrgetter(*axes.split())
    assert set(map(triple, PAIRWISE + wide())) == set(map(triple, possible_cells()))
