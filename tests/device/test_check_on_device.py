"""`check` on the pretend devices, and mistakes that only a device shows."""

import importlib
import inspect
import textwrap

import pytest
import torch
import torch.distributed as dist

from rankwise import ParityError, assert_parity
from rankwise.models import mlp
from rankwise.records.errors import InternalError
from small_models import model, scale_gradient

EAGER = {"ac": "none", "dynamic": "off", "backend": "eager"}


def one_call():
    return mlp.inputs()[:1]


@pytest.mark.ranks(dp=2)
@pytest.mark.parametrize("data_parallel", ["fsdp2", "fsdp1", "ddp"])
def test_each_kind_of_data_parallelism_trains_in_bfloat16(mesh, data_parallel):
    recipe = EAGER | {"data_parallel": data_parallel, "dtype": "bfloat16", "steps": 1}
    verdict = assert_parity(mlp.build, one_call, mesh=mesh, **recipe)
    assert (verdict.ranks_backend, len(verdict.steps)) == ("gloo-cuda", 3)


@pytest.mark.ranks(dp=2)
def test_the_peak_is_the_devices_without_the_references(mesh):
    width, rows = 128, 1024
    layer, activation = 4 * width * width, 4 * rows * width

    def build():
        return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(4)))

    usage = assert_parity(build, lambda: [torch.randn(rows, width)], mesh=mesh, steps=1, **EAGER).usage.compiled
    parts = usage.peak_parts
    assert (parts["weights"], parts["gathered weights"], parts["gradients"]) == (2 * layer, 4 * layer, 2 * layer)
    assert 4 * layer <= parts["optimizer state"] < 4 * layer + 64
    # The three between the layers, and the weights that the root keeps gathered.
    assert 3 * activation <= usage.saved_bytes <= 3 * activation + 8 * layer
    # Beside those: the input, the output, its gradient and the next, and one layer's whole gradient.
    passing = usage.peak_bytes - parts["weights"] - parts["optimizer state"]
    assert 0 <= passing - (7 * activation + 5 * layer) < 64
    assert usage.by_axis() == {"dp": (2, 8 * layer)}


@pytest.mark.ranks(dp=2)
def test_the_gradients_that_fsdp1_frees_late_do_not_lower_a_later_call(mesh):
    def usage_of(*rows):
        def inputs():
            return [torch.randn(each, mlp.WIDTH) for each in rows]

        return assert_parity(mlp.build, inputs, mesh=mesh, **EAGER | {"data_parallel": "fsdp1"}).usage.parallel

    first, later = usage_of(64, 4), usage_of(4, 64)
    assert (later.peak_bytes, later.saved_bytes) == (first.peak_bytes, first.saved_bytes)


@pytest.mark.ranks(replicate=2)
def test_a_small_fault_is_confirmed_on_nudged_weights(mesh):
    with pytest.raises(ParityError, match=r"(?s)mismatch in the compiled stage.*is scaled by 1\.00"):
        assert_parity(mlp.build, one_call, mesh=mesh, **EAGER | {"backend": scale_gradient(1.002)})


@pytest.mark.ranks(dp=2)
def test_the_joined_reference_leaves_every_rank_as_many_groups(mesh):
    """Or a mesh that is split from a default group with a `device_id` gets other names on other ranks."""
    assert_parity(mlp.build, one_call, mesh=mesh, reference="joined", **EAGER)
    counts = [None, None]
    dist.all_gather_object(counts, len(dist.distributed_c10d._world.pg_names))
    assert counts[0] == counts[1]


@pytest.mark.ranks(1)
def test_a_model_that_leaves_a_tensor_on_the_cpu_is_an_error():
    build = model(lambda layer, x: layer(x) * torch.ones(1, 1))
    with pytest.raises(ParityError, match=r"(?s)error in the reference stage.*same device"):
        assert_parity(build, one_call, **EAGER)


def take_out(module_name, path, text):
    """Remove `text` from one of rankwise's functions, in this rank."""
    module = importlib.import_module(f"rankwise.{module_name}")
    function = module
    for name in path.split("."):
        function = getattr(function, name)
    source = textwrap.dedent(inspect.getsource(function))
    assert text in source
    names = dict(vars(module))
    exec(source.replace(text, ""), names)
    function.__code__ = names[function.__name__].__code__


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (("judge.checksum", "checksum", ".cpu()"), InternalError, "tensor on the CPU"),
        (("judge.sums", "_of_floats", ".cpu()"), InternalError, "same device"),
        (("parity.runs.calls", "Calls.projection", ".to(part.device)"), ParityError, "same device"),
    ],
    ids=["checksum", "sums", "projection"],
)
def test_a_planted_mistake_that_the_cpu_would_hide_fails(mistake, error, words):
    take_out(*mistake)
    with pytest.raises(error, match=words):
        assert_parity(mlp.build, one_call, **EAGER)
