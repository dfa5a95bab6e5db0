"""The matrix of models and recipes, as data."""

import itertools
from typing import NamedTuple

import torch

from rankwise.models import bert, llama, mlp, moco

MODELS = {
    "mlp": (mlp, lambda batch, length: torch.randn(batch * length, mlp.WIDTH, requires_grad=True)),
    "llama": (llama, lambda batch, length: torch.randint(llama.VOCABULARY, (batch, length))),
    "bert": (bert, bert.batch),
    "moco": (moco, lambda batch, length: tuple(torch.randn(2, length, moco.FEATURES))),
}
AXES = {
    "model": ("mlp", "llama", "bert", "moco"),
    "parallelism": ("tp", "fsdp1", "fsdp2", "ddp", "fsdp_tp", "hsdp_tp"),
    "ac": ("none", "full", "selective"),
    "scope": ("block", "inner", "model"),
    "backend": ("eager", "aot_eager", "aot_eager_decomp_partition", "inductor"),
    "shapes": ("static", "auto", "on", "ragged"),
    "dtype": ("float32", "bfloat16"),
}
# The mesh and the data parallelism. DDP with TP needs a private call, and is in test_training_loops.py.
PARALLELISM = {
    "tp": ({"tp": 2}, "fsdp2"),
    "fsdp1": ({"dp": 2}, "fsdp1"),
    "fsdp2": ({"dp": 2}, "fsdp2"),
    "ddp": ({"dp": 2}, "ddp"),
    "fsdp_tp": ({"dp": 2, "tp": 2}, "fsdp2"),
    "hsdp_tp": ({"replicate": 2, "dp": 2, "tp": 2}, "fsdp2"),
}
# torch.compile's `dynamic`, and each call's batch and length. Under "ragged", each dp rank adds to the length.
SHAPES = {
    "static": ("off", [(3, 6), (3, 6)]),
    "auto": ("auto", [(3, 6), (3, 10), (3, 14)]),
    "on": ("on", [(3, 6), (5, 14)]),
    "ragged": ("auto", [(3, 6), (3, 18), (3, 22)]),
}
LEFT_OUT = [
    ({"model": "moco", "parallelism": "tp"}, "its all-gather on the default group takes every rank for a dp rank"),
    ({"model": "moco", "parallelism": "fsdp_tp"}, "as above"),
    ({"model": "moco", "parallelism": "hsdp_tp"}, "as above"),
    ({"model": "moco", "shapes": "ragged"}, "all_gather needs the same size on every rank"),
    ({"parallelism": "tp", "shapes": "ragged"}, "there is one dp rank"),
]


class Cell(NamedTuple):
    model: str
    parallelism: str
    ac: str
    scope: str
    backend: str
    shapes: str
    dtype: str

    @property
    def left_out(self):
        return any(values.items() <= self._asdict().items() for values, _ in LEFT_OUT)


def hooks_of(cell, rank):
    """The cell's case."""
    model, make_call = MODELS[cell.model]
    axes, sizes = PARALLELISM[cell.parallelism][0], SHAPES[cell.shapes][1]
    extra = rank // axes.get("tp", 1) if cell.shapes == "ragged" else 0
    return {
        "build": model.build,
        "inputs": lambda: [make_call(batch, length + extra) for batch, length in sizes],
        "tp_plan": model.TP_PLAN if "tp" in axes else None,
        "parallelize": getattr(model, "parallelize", None) if "tp" in axes else None,
        "loss": getattr(model, "loss", None),
    }


def recipe_of(cell):
    """The cell's recipe, but for its mesh."""
    options = {"ac": cell.ac, "compile_scope": cell.scope, "backend": cell.backend, "dtype": cell.dtype}
    return options | {"data_parallel": PARALLELISM[cell.parallelism][1], "dynamic": SHAPES[cell.shapes][0]}


def cells_in(table):
    return [Cell(*row.split()) for row in table.strip().splitlines()]


# These run by default. They hold every value but Inductor, which the headline test has, and meet no known bug.
DEFAULT = cells_in("""
    mlp    tp       none       block  aot_eager_decomp_partition  on      float32
    mlp    fsdp1    none       model  eager                       ragged  bfloat16
    mlp    hsdp_tp  none       model  eager                       static  float32
    llama  fsdp2    none       inner  eager                       on      float32
    llama  ddp      selective  block  eager                       static  float32
    llama  fsdp_tp  full       inner  aot_eager_decomp_partition  static  float32
    bert   tp       selective  inner  eager                       auto    float32
    bert   fsdp_tp  full       block  aot_eager                   static  float32
    moco   fsdp2    none       model  aot_eager                   static  bfloat16
""")
# With the known bugs worked around, these rows hold every possible pair; test_matrix.py checks that.
PAIRWISE = cells_in("""
    mlp    tp       none       block  aot_eager_decomp_partition  on      float32
    mlp    tp       selective  model  aot_eager                   static  bfloat16
    mlp    fsdp1    none       model  eager                       ragged  bfloat16
    mlp    fsdp2    full       block  inductor                    ragged  float32
    mlp    ddp      none       inner  inductor                    auto    float32
    mlp    fsdp_tp  none       block  inductor                    auto    bfloat16
    mlp    fsdp_tp  selective  inner  aot_eager                   static  bfloat16
    mlp    hsdp_tp  full       inner  aot_eager                   auto    float32
    mlp    hsdp_tp  selective  block  aot_eager_decomp_partition  ragged  bfloat16
    llama  tp       full       model  inductor                    static  bfloat16
    llama  fsdp1    none       block  aot_eager                   auto    bfloat16
    llama  fsdp2    none       inner  eager                       on      float32
    llama  ddp      selective  block  eager                       static  float32
    llama  fsdp_tp  full       inner  aot_eager_decomp_partition  ragged  float32
    llama  hsdp_tp  full       model  eager                       on      float32
    bert   tp       selective  inner  eager                       auto    float32
    bert   fsdp1    full       block  aot_eager_decomp_partition  static  bfloat16
    bert   fsdp2    none       inner  aot_eager_decomp_partition  static  float32
    bert   ddp      selective  model  aot_eager                   ragged  bfloat16
    bert   fsdp_tp  none       model  eager                       on      bfloat16
    bert   hsdp_tp  none       block  inductor                    static  float32
    moco   fsdp1    full       inner  aot_eager                   on      float32
    moco   fsdp1    selective  model  inductor                    on      float32
    moco   fsdp2    none       model  aot_eager                   static  bfloat16
    moco   fsdp2    selective  model  aot_eager_decomp_partition  auto    bfloat16
    moco   ddp      none       model  aot_eager_decomp_partition  static  float32
    moco   ddp      full       block  eager                       on      float32
    bert   fsdp_tp  full       block  aot_eager                   static  float32
    llama  fsdp1    full       model  eager                       ragged  float32
    mlp    fsdp_tp  none       inner  eager                       ragged  float32
    mlp    hsdp_tp  none       model  eager                       static  float32
""")


def bugs_in(cell):
    """The known bugs that a cell meets on some torch, in order. It fails with the first that applies."""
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
    return names


def wasteful_bug_in(cell):
    """The known bug that gives a cell an excess, if any. The other models send too much else for it to be one."""
    if cell.model != "mlp" or "tp" not in cell.parallelism or cell.ac == "none":
        return None
    if cell.backend == "eager":
        return None if cell.scope == "inner" else "eager-backend-recomputes-whole"
    return "compiled-block-recomputed-whole" if cell.scope == "inner" else None


def worked_around(cell):
    bugs = bugs_in(cell)
    if "tp-symbolic-sequence" in bugs:
        cell = cell._replace(shapes="static")
    if "masked-partial-input" in bugs:
        cell = cell._replace(scope="block")
    return cell._replace(scope="inner") if "checkpointed-randomness" in bugs else cell


def with_neighbours(cells):
    """An expected failure checks nothing, so each such cell is followed by one with the bugs' workarounds."""
    return list(dict.fromkeys(each for cell in cells for each in (cell, worked_around(cell))))


def taking_turns():
    """Every model under every parallelism with every kind of shapes. The other axes take turns."""
    turns = (itertools.cycle(AXES[axis]) for axis in ("ac", "scope", "backend", "dtype"))
    acs, scopes, backends, dtypes = turns
    for model, parallelism in itertools.product(AXES["model"], AXES["parallelism"]):
        next(scopes), next(backends), next(dtypes)  # Or they would keep step with the shapes, and with each other.
        for shapes in AXES["shapes"]:
            cell = Cell(model, parallelism, next(acs), next(scopes), next(backends), shapes, next(dtypes))
            if not cell.left_out and cell not in PAIRWISE:
                yield cell


def wide():
    """Those cells, and one for each model, backend and dtype that they and the pairwise rows never bring together."""
    cells = list(taking_turns())
    covered = {(cell.model, cell.backend, cell.dtype) for cell in PAIRWISE + cells}
    for model, backend, dtype in itertools.product(AXES["model"], AXES["backend"], AXES["dtype"]):
        if (model, backend, dtype) not in covered:
            cells.append(Cell(model, "fsdp2", "full", "block", backend, "auto", dtype))
    return cells
