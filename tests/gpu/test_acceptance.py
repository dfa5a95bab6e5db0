"""What `make test-gpu` asks of a backend, besides the doctor and the headline test."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from case_files import CASES
from commands import torchrun, with_json
from junit import read_outcomes
from rank_faults import FAULTS, SAMPLES
from rankwise import ParityError, assert_parity
from rankwise.models import bert, mlp
from small_models import scale_gradient

pytestmark = pytest.mark.gpu
HERE = Path(__file__).parent


@pytest.fixture
def backend_flags(request):
    sharing = ["--ranks-share-gpus"] if request.config.getoption("ranks_share_gpus") else []
    return [f"--ranks-backend={request.config.getoption('ranks_backend')}", *sharing]


@pytest.mark.parametrize(
    "size", [pytest.param(n, marks=pytest.mark.ranks(n, timeout=30), id=name) for name, n in (("one", 1), ("four", 4))]
)
def test_all_reduce(rank, device, size):
    for where in (device, "cpu"):
        total = torch.full((1024,), rank + 1.0, device=where)
        dist.all_reduce(total)
        assert total.eq(size * (size + 1) / 2).all(), f"wrong sum on {where}"


@pytest.mark.ranks(4, timeout=30)
def test_a_mesh_after_a_group_of_some_ranks(rank, device):
    """Both groups would hang ranks whose default group is bound to a device."""
    for backend, where in (("gloo", "cpu"), (None, device)):
        pair = dist.new_group([0, 1], backend=backend)
        if rank < 2:
            total = torch.ones(1, device=where)
            dist.all_reduce(total, group=pair)
            assert total.item() == 2
    mesh = dist.init_device_mesh(device.type, (2, 2), mesh_dim_names=("dp", "tp"))
    total = torch.tensor([rank + 1.0], device=device)
    for axis in ("dp", "tp"):
        dist.all_reduce(total, group=mesh.get_group(axis))
    assert total.item() == 10


def test_rank_faults(pytester, backend_flags):
    # What different collectives do to each other is undefined under NCCL, so those faults are not among these.
    names = ["assert_while_peers_wait", "segfault", "hang_one_never_arrives", "one_skips_one_waits"]
    names += ["xfail_on_one_rank", "unmatched_collective", "the_next_one_runs"]
    pytester.makepyfile(test_faults=(SAMPLES / "faults.py").read_text())
    chosen = [f"test_faults.py::test_{name}" for name in names]
    pytester.runpytest_subprocess("--junitxml=out.xml", *backend_flags, *chosen)
    outcomes = read_outcomes(pytester.path / "out.xml")
    assert [outcomes[f"test_{name}"][0] for name in names] == [FAULTS[name][0] for name in names]
    for name in names:
        for pattern in FAULTS[name][1:]:
            assert re.search(pattern, outcomes[f"test_{name}"][1]), name


def test_check_in_bfloat16_with_steps(tmp_path, backend_flags):
    recipe = ["--dtype=bfloat16", "--steps=3", "--backend=aot_eager"]
    done, verdict = with_json(tmp_path, "check", CASES / "tp_mlp_flat.py", *recipe, *backend_flags)
    assert (verdict["verdict"], len(verdict["steps"])) == ("pass", 9), done.stdout
    assert f"--ranks-backend={verdict['ranks_backend']}" in backend_flags


@pytest.mark.ranks(dp=2, tp=2)
def test_a_planted_gradient_is_caught(mesh, rank):
    with pytest.raises(ParityError, match=r"(?s)mismatch in the compiled stage.*grad blocks"):
        backend = scale_gradient(1.01 if rank == 3 else 1.0)
        assert_parity(mlp.build, mlp.inputs, mesh=mesh, tp_plan=mlp.TP_PLAN, ac="none", backend=backend)


@pytest.mark.ranks(tp=2)
def test_a_model_built_on_the_device_with_dropout(mesh, device):
    recipe = {"ac": "none", "dynamic": "off", "backend": "eager", "steps": 1}
    build, inputs = (lambda: bert.Encoder(1, dropout=0.2).to(device)), (lambda: bert.inputs()[:1])
    assert "randomness" in str(assert_parity(build, inputs, mesh=mesh, tp_plan=bert.TP_PLAN, **recipe))


def test_ops_outlives_indices_that_are_out_of_range(tmp_path, backend_flags):
    case = str(HERE / "lookup.py")
    done, result = with_json(tmp_path, "ops", case, "--samples=4", *backend_flags)
    found = result["operators"][case]
    assert (done.returncode, found["verdict"], found["notes"]) == (0, "pass", []), done.stdout
    # A lost context would cost the trials that come after it.
    assert found["outcomes"]["pass"] == found["trials"] > 30


def test_audit_tells_a_healthy_script_from_a_faulty_one(tmp_path, monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    shutil.copy(HERE / "train.py", tmp_path)
    backend = request.config.getoption("ranks_backend")
    script = ["train.py", "cpu" if backend == "gloo" else "cuda", "nccl" if backend == "nccl" else "gloo"]
    on_two = ["--", *torchrun(), "--nproc-per-node=2", *script]
    against = shlex.join([sys.executable, *script])
    done, verdict = with_json(tmp_path, "audit", "--steps=3", "--against", against, *on_two, cwd=tmp_path)
    assert verdict["verdict"] == "pass", done.stdout
    done, verdict = with_json(tmp_path, "audit", "--steps=3", *on_two, "--never-synchronise", cwd=tmp_path)
    assert verdict["checks"]["replicas"]["cause"] == "never_synchronised", done.stdout
