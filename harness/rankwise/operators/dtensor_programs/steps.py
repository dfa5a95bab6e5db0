"""The steps that random programs are made of, as source text.

A program has four inputs: `x` and `y` of shape [rows, columns], `w` of shape [columns, columns + 2], and `z`, which is
like `x` but needs no gradient, and so may be changed in place. A step keeps those shapes. All are smooth in `x` and
`y`, so that rounding cannot flip a result.

In the text, `{any}` is a random choice of shards and replicas, and `{n}` is the size of the mesh's last axis.
`{strides}` leaves a tensor as it is, or stores it by columns. The other fields are placements that replicate on all
axes but the one that they name. `tp` is the last axis, as a mesh.
"""

import textwrap
from dataclasses import dataclass


@dataclass(frozen=True)
class ProgramStep:
    """One or more statements of a program."""

    name: str
    code: str
    # The same computation on plain tensors, if that is other text.
    plain: str | None = None
    # The name of the module that it calls, from runtime.py.
    module: str | None = None
    # Whether it needs a number of columns that never changes, and that the ranks divide.
    fixed_columns: bool = False
    # Whether it only computes a new `x`, so that it can be a checkpointed region.
    is_pure: bool = True
    checkpointed: bool = False
    least_axes: int = 1
    # How often it is drawn, against the rest of its family. One that nearly always meets a known bug hides all others.
    weight: float = 1

    @property
    def label(self) -> str:
        return f"checkpointed {self.name}" if self.checkpointed else self.name

    @property
    def source(self) -> str:
        if not self.checkpointed:
            return self.code
        body = textwrap.indent(f"{self.code}\nreturn x", "    ")
        return f"def region(x, y, w):\n{body}\nx = checkpoint(region, x, y, w, use_reentrant=False)"

    @property
    def plain_source(self) -> str:
        return self.plain or self.code


_SAME = "x = x.clone()"
_LIKE_X = "x.device_mesh, x.placements, shape=x.shape, stride=x.stride()"

OPERATORS = (
    ProgramStep("tanh", "x = x.tanh()"),
    ProgramStep("silu", "x = F.silu(x)"),
    ProgramStep("scale", "x = x * 0.5"),
    ProgramStep("shift", "x = x + 1"),
    ProgramStep("add", "x = x + y"),
    ProgramStep("mul", "x = x * y"),
    ProgramStep("mask", "x = x * (y.detach() > 0.123).float()"),
    ProgramStep("where", "x = torch.where(y > 0.123, x, y)"),
    ProgramStep("matmul", "x = x @ w @ w.t() / 4"),
    ProgramStep("linear", "x = F.linear((x @ w).sin(), w)"),
    ProgramStep("gram", "x = (x @ y.t()).tanh() @ y"),
    ProgramStep("softmax", "x = x.softmax(-1)"),
    ProgramStep("softmax-rows", "x = x.softmax(0)"),
    ProgramStep("mean-rows", "x = x - x.mean(0, keepdim=True) / 2"),
    ProgramStep("mean", "x = x + y.mean()"),
    ProgramStep("sum-columns", "x = x * y.sum(1, keepdim=True)"),
    ProgramStep("layer-norm", "x = F.layer_norm(x, x.shape[-1:])"),
    ProgramStep("cumsum", "x = x.cumsum(0)"),
    ProgramStep("detach", "x = x.detach() + x"),
    ProgramStep("ones-like", "x = x + torch.ones_like(y)"),
    ProgramStep("swap", "x, y = y, x", is_pure=False),
    ProgramStep("branch", "y = x.cos()", is_pure=False),
)
VIEWS = (
    ProgramStep("transpose", "x = x.t().contiguous().t()"),
    ProgramStep("flatten", "x = x.flatten().view(x.shape)"),
    ProgramStep("unflatten", "x = x.reshape(x.shape[0], 2, -1).sin().flatten(1)", fixed_columns=True),
    ProgramStep("unsqueeze", "x = x.unsqueeze(0).squeeze(0)"),
    ProgramStep("expand", "x = x.expand(2, -1, -1).sum(0)"),
    ProgramStep("chunk", "x = torch.cat(x.chunk(2, 1)[::-1], 1)"),
    ProgramStep("slice", "x = torch.cat([x[1:], y[:1]])"),
    ProgramStep("select", "x = x + y[0]"),
    ProgramStep("gathered-view", "x = x.contiguous().redistribute(mesh, {replicated}).view(-1).view(x.shape)", _SAME),
    ProgramStep("stack-last", "x = torch.stack([x, y], -1).sin().sum(-1)"),
    ProgramStep("stack", "x = torch.stack([x, y]).sum(0)"),
)
REDISTRIBUTIONS = (
    ProgramStep("redistribute", "x = x.redistribute(placements={any})", _SAME),
    ProgramStep("redistribute-async", "x = x.redistribute(mesh, {any}, async_op=True)", _SAME),
    ProgramStep(
        "redistribute-like", "x = x.redistribute(placements={any}) + y.redistribute(placements={any})", "x = x + y"
    ),
)
LOCALS = (
    ProgramStep("to-local", f"x = DTensor.from_local(x.to_local() * 2, {_LIKE_X})", "x = x * 2"),
    ProgramStep(
        "no-gradient",
        f"x = y * Blocked.apply(DTensor.from_local(x.to_local(){{strides}}, {_LIKE_X}))",
        "x = y * x.detach()",
    ),
    ProgramStep("full-tensor", "x = DTensor.from_local(x.full_tensor().sin(), mesh, {replicated})", "x = x.sin()"),
    ProgramStep(
        "local-columns",
        "local = x.redistribute(mesh, {last_columns}).to_local()\n"
        "x = DTensor.from_local(local.sin(), mesh, {last_columns})",
        "x = x.sin()",
        fixed_columns=True,
    ),
    ProgramStep(
        "grad-placements",
        "x = x.redistribute(mesh, {last_rows})\n"
        "row = y.sum(0).full_tensor(grad_placements={last_partial})\n"
        f"x = DTensor.from_local(x.to_local() * row, {_LIKE_X})",
        "x = x * y.sum(0)",
    ),
)
IN_PLACE = (
    ProgramStep("mul_", "x = x.clone().mul_(y)"),
    ProgramStep("add_", "x = x.clone().add_(y)"),
    ProgramStep("view-mul_", "x = x.clone()\nx.t().mul_(2)"),
    ProgramStep("local-mul_", "x = x.clone()\nwith torch.no_grad():\n    x.to_local().mul_(2)", "x = x + x.detach()"),
    ProgramStep("input-mul_", "x = x + z.mul_(2)", is_pure=False),
    ProgramStep("input-add_", "z.add_(x.detach())", is_pure=False),
    ProgramStep("input-copy_", "x = x * z.clone()\nz.copy_(y.detach())", is_pure=False, weight=0.25),
    ProgramStep("input-view-mul_", "z.t().mul_(2)\nx = x + z", is_pure=False),
    ProgramStep("input-local-mul_", "z.to_local().mul_(2)\nx = x + z", "z.mul_(2)\nx = x + z", is_pure=False),
)
COLLECTIVES = (
    ProgramStep(
        "all-reduce",
        'x = DTensor.from_local(funcol.all_reduce(x.full_tensor(){strides}, "sum", tp), mesh, {replicated})',
        "x = x * {n}",
    ),
    ProgramStep(
        "all-gather",
        "local = x.redistribute(mesh, {last_columns}).to_local(){strides}\n"
        "x = DTensor.from_local(funcol.all_gather_tensor(local, 1, tp), mesh, {last_partial})",
        "x = x * {n}",
        fixed_columns=True,
    ),
    ProgramStep(
        "reduce-scatter",
        "local = x.full_tensor(grad_placements={last_partial}){strides}\n"
        'x = DTensor.from_local(funcol.reduce_scatter_tensor(local, "sum", 1, tp), mesh, {last_columns})',
        "x = x * {n}",
        fixed_columns=True,
    ),
    ProgramStep(
        "blocking-all-reduce",
        "local = y.detach().full_tensor().contiguous().clone()\n"
        "if torch.distributed.all_reduce(local, group=tp.get_group()) is None:\n"
        "    x = x * DTensor.from_local(local, mesh, {replicated})",
        "x = x * y.detach() * {n}",
    ),
    ProgramStep(
        "all-to-all",
        "local = funcol.all_to_all_single(x.full_tensor().t().contiguous(), None, None, tp)\n"
        "local = funcol.all_to_all_single(local.sin(), None, None, tp)\n"
        "x = DTensor.from_local(local.t(), mesh, {replicated})",
        "x = x.sin()",
        fixed_columns=True,
    ),
)
GRAPH_BREAKS = (
    ProgramStep("graph-break", "torch._dynamo.graph_break()", "pass", is_pure=False),
    ProgramStep(
        "local-graph-break",
        f"local = x.to_local()\ntorch._dynamo.graph_break()\nx = DTensor.from_local(local * 2, {_LIKE_X})",
        "x = x * 2",
        is_pure=False,
        weight=0.2,
    ),
)
SIZES = (
    ProgramStep("divide-by-rows", "x = x / x.shape[0]"),
    ProgramStep("divide-by-numel", "x = x + y / y.numel()"),
    ProgramStep("root-of-columns", "x = x * x.size(1) ** -0.5"),
    ProgramStep("branch-on-rows", "x = x.sin() if x.shape[0] % 2 else x.cos()"),
    ProgramStep("half-the-rows", "x = x + y[: y.shape[0] // 2 + 1].sum(0)"),
)
_ON_LOCAL_ROWS = (
    "rows, columns = x.shape\n"
    "local = %s(x.redistribute(mesh, {first_rows}).to_local()).contiguous()\n"
    "x = DTensor.from_local(local, mesh, {first_rows}, shape=torch.Size([rows, columns]), stride=(columns, 1))"
)
MODULES = (
    ProgramStep(
        "tp",
        "x = DTensor.from_local(tp_mlp(x.full_tensor()), mesh, {replicated})",
        "x = tp_mlp(x)",
        module="tp_mlp",
        fixed_columns=True,
    ),
    ProgramStep(
        "sequence-parallel",
        "rows = DTensor.from_local(x.full_tensor(), tp, [Replicate()]).redistribute(tp, [Shard(0)])\n"
        "x = DTensor.from_local(sp_mlp(rows).full_tensor(), mesh, {replicated})",
        "x = sp_mlp(x)",
        module="sp_mlp",
        fixed_columns=True,
    ),
    ProgramStep("fsdp", _ON_LOCAL_ROWS % "fsdp_mlp", "x = fsdp_mlp(x)", module="fsdp_mlp", fixed_columns=True),
    ProgramStep(
        "fsdp-tp",
        _ON_LOCAL_ROWS % "fsdp_tp_mlp",
        "x = fsdp_tp_mlp(x)",
        module="fsdp_tp_mlp",
        fixed_columns=True,
        least_axes=2,
    ),
)
# Each family, and how often a step is drawn from it.
FAMILIES = {
    OPERATORS: 8,
    VIEWS: 3,
    REDISTRIBUTIONS: 3,
    LOCALS: 2,
    IN_PLACE: 2,
    COLLECTIVES: 2,
    GRAPH_BREAKS: 1,
    SIZES: 2,
    MODULES: 1,
}
# It multiplies, so that even a program without steps has a graph.
PLAIN_RETURN = ProgramStep("return", "return (x * 2,)")
RETURNS = (
    ProgramStep("return-as-is", "return x, y * 2"),
    ProgramStep("return-view", "x = x * 2\nreturn x, x.t()", weight=0.15),
    ProgramStep("return-input-view", "return x * 2, y.t()", weight=0.15),
    ProgramStep("return-sum", "return (x.sum(),)"),
    ProgramStep("return-mean", "return (x.mean(0),)"),
    ProgramStep("return-full", "return ((x * 2).full_tensor(),)", "return (x * 2,)"),
    ProgramStep("return-async", "return ((x * 2).redistribute(mesh, {any}, async_op=True),)", "return (x * 2,)"),
)
