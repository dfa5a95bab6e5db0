"""`ops` passes no wrong rule, whatever it raises and whatever else the case computes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from rankwise.operators.engine.fault import NOT_REPEATED
from rankwise.operators.engine.report import NO_BACKWARD
from rankwise.records.results import read_results

RULE = str(Path(__file__).with_name("rule.py"))
periodic = pytest.mark.periodic


def variant(folder, source):
    """rule.py, with some of its definitions replaced."""
    (folder / "case.py").write_text(Path(RULE).read_text() + textwrap.dedent(source))
    return folder / "case.py"


TYPO = "error in the parallel stage: RuntimeError: unsupported operand"
WRONG_OUTPUT = "mismatch in the parallel stage: wrong output from own.total"
WRONG_GRADIENT = "mismatch in the parallel stage: wrong gradient from own.total_back"


@pytest.mark.parametrize(
    ("mistake", "status", "signature"),
    [
        ("none", 0, ""),
        ("wrong", 1, WRONG_OUTPUT),
        ("typo", 1, TYPO),
        ("typo-if-sharded", 1, TYPO),
        ("wrong,dropout", 1, WRONG_OUTPUT),
        ("no-rule", 2, ""),
        ("wrong-backward,no-grad", 0, ""),
        ("wrong-backward", 1, f"{WRONG_GRADIENT} with a sharded gradient"),
        pytest.param("dropout", 0, "", marks=periodic),
        pytest.param("wrong-backward,dropout", 1, WRONG_GRADIENT, marks=periodic),
        pytest.param("no-backward-rule", 0, "", marks=periodic),
        pytest.param("wrong,tiny", 1, "mismatch in the parallel stage: wrong output", marks=periodic),
        pytest.param("wrong,floor", 1, "mismatch in the parallel stage: wrong output", marks=periodic),
    ],
)
def test_a_sharding_rule_gets_its_status_and_signature(command, tmp_path, mistake, status, signature):
    seen, text = command(mistake, "ops", RULE, "--results", tmp_path / "results")
    (result,) = read_results(tmp_path / "results")
    assert (seen, result.outcome) == (status, ["passed", "failed", "skipped"][status]), text
    assert signature in (result.signature or "")
    assert (NO_BACKWARD in result.details["notes"]) == (mistake in ("wrong-backward,no-grad", "no-backward-rule"))


RAISES = """
    def declining(x, dim):
        {statement}
    register_sharding(torch.ops.own.total.default)(declining)
"""


@pytest.mark.parametrize(
    "statement",
    [
        "raise NotImplementedError('does not have a sharding strategy registered')",
        pytest.param("torch.nn.Module()(x)", marks=periodic),  # It is torch that raises NotImplementedError.
    ],
)
def test_a_rule_that_raises_what_torch_declines_with_is_an_error(command, tmp_path, statement):
    status, text = command("no-rule", "ops", variant(tmp_path, RAISES.format(statement=statement)), "--samples=1")
    assert (status, "error in the parallel stage: NotImplementedError" in text) == (1, True), text


@periodic
@pytest.mark.parametrize("strategy", ["[None], [Replicate(), None]", "[0], [0, None]"])
def test_a_rule_whose_answer_makes_torch_raise_is_an_error(command, tmp_path, strategy):
    case = variant(tmp_path, RAISES.format(statement=f"return [({strategy})]"))
    status, text = command("no-rule", "ops", case, "--samples=1")
    assert (status, "error in the parallel stage" in text) == (1, True), text


def test_a_plain_tensor_beside_a_dtensor_is_declined_and_no_fault(command, tmp_path):
    case = variant(tmp_path, "Model.forward = lambda self, x, dim: x + torch.ones(x.shape)")
    status, text = command("none", "ops", case, "--samples=1")
    assert (status, "got a plain tensor beside a DTensor" in text) == (2, True), text


RANDOM = {
    "behind a dropout": "Model.forward = lambda self, x, dim: torch.nn.functional.dropout(total(x, dim), 0.5)",
    "beside a seeded draw": """
        def forward(self, x, dim):
            torch.manual_seed(0)
            return total(x, dim), torch.randint_like(x.detach() > 0, 1000, dtype=torch.int64)
        Model.forward = forward
    """,
    "from one operator": """
        @torch.library.custom_op("own::with_noise", mutates_args=())
        def with_noise(x: torch.Tensor, dim: int) -> tuple[torch.Tensor, torch.Tensor]:
            return torch.rand_like(x), x.cumsum(dim)
        with_noise.register_fake(lambda x, dim: (torch.empty_like(x), torch.empty_like(x)))
        @register_sharding(torch.ops.own.with_noise.default)
        def strategies(x, dim):
            free = [Shard(d) for d in range(x.ndim) if "wrong" in M or d != dim % x.ndim]
            return [([p, p], [p, None]) for p in (Replicate(), *free)]
        Model.forward = lambda self, x, dim: with_noise(x.detach(), dim)
    """,
}


@periodic
@pytest.mark.parametrize("name", RANDOM)
def test_randomness_hides_no_wrong_rule_and_the_script_fails_only_for_that(command, tmp_path, name):
    case = variant(tmp_path, RANDOM[name])
    assert command("none", "ops", case)[0] == 0
    status, text = command("wrong", "ops", case, "--scripts", tmp_path / "scripts")
    assert (status, "wrong output from own." in text) == (1, True), text
    assert_fails_only_with("wrong", next((tmp_path / "scripts").iterdir()))


def assert_fails_only_with(wrong, script):
    for mistake, is_wrong in ((wrong, True), ("none", False)):
        environment = os.environ | {"MISTAKE": mistake}
        done = subprocess.run([sys.executable, script], capture_output=True, text=True, env=environment, timeout=300)
        assert (done.returncode, "Tensor-likes are not close" in done.stderr) == (is_wrong, is_wrong), done.stderr


NOTES_ITS_HASH = """
    def forward(self, x, dim):
        if torch.distributed.is_initialized():
            Path(os.environ["HASHES"], str(torch.distributed.get_rank())).write_text(str(hash("sum")))
        return total(x, dim)
    from pathlib import Path
    Model.forward = forward
"""


@periodic
def test_a_scripts_ranks_have_the_hash_seeds_that_met_the_fault(tmp_path, hash_seeds_by_rank):
    def hashes_of(command, name):
        (tmp_path / name).mkdir()
        environment = os.environ | {"MISTAKE": "wrong", "HASHES": str(tmp_path / name)}
        assert subprocess.run([sys.executable, *command], env=environment, timeout=300).returncode == 1
        return [(tmp_path / name / rank).read_text() for rank in "01"]

    options = ["--samples=1", "--ranks-backend=gloo", "--scripts", tmp_path / "scripts"]
    in_ops = hashes_of(["-m", "rankwise", "ops", variant(tmp_path, NOTES_ITS_HASH), *options], "in-ops")
    assert in_ops[0] != in_ops[1]
    assert hashes_of([next((tmp_path / "scripts").iterdir())], "in-script") == in_ops


@periodic
def test_the_script_for_a_wrong_backward_rule_fails_until_that_is_mended(command, tmp_path):
    command("wrong-backward", "ops", RULE, "--scripts", tmp_path)
    assert_fails_only_with("wrong-backward", next(tmp_path.iterdir()))


@periodic
def test_a_random_output_hides_no_fault_of_the_compiled_stage(command, tmp_path):
    source = """
        def careless(graph, inputs):
            return lambda *args: [y * 2 if "wrong-backend" in M else y for y in graph(*args)]
        torch._dynamo.backends.registry._COMPILER_FNS["eager"] = careless
    """
    for mistake, status in (("dropout", 0), ("dropout,wrong-backend", 1)):
        seen, text = command(mistake, "ops", variant(tmp_path, source), "--backend=eager", "--samples=4")
        assert (seen, "mismatch in the compiled stage" in text) == (status, bool(status)), text


@periodic
@pytest.mark.parametrize(
    ("compiled", "status", "words"),
    [("x @ torch.cat([x, x, x])", 1, "error in the compiled stage"), ("print(x)", 2, "nothing was judged")],
    ids=["an operator fails", "Dynamo declines"],
)
def test_only_what_dynamo_declines_is_unsupported_when_compiled(command, tmp_path, compiled, status, words):
    forward = f"Model.forward = lambda self, x, dim: {compiled} if torch.compiler.is_compiling() else total(x, dim)"
    seen, text = command("none", "ops", variant(tmp_path, forward), "--backend=eager", "--samples=1")
    assert (seen, words in text) == (status, True), text


ONCE = """
    def forward(self, x, dim):
        y = total(x, dim)
        if type(x) is not torch.Tensor and torch.distributed.get_rank() == 0 and not os.path.exists(__file__ + ".seen"):
            open(__file__ + ".seen", "w").close()
            y.detach().to_local().add_(1)
        return y
    Model.forward = forward
"""


@periodic
def test_a_wrong_result_that_does_not_come_again_is_still_a_fault(command, tmp_path):
    status, text = command("none", "ops", variant(tmp_path, ONCE), "--samples=1")
    assert (status, NOT_REPEATED in text) == (1, True), text


LATE = """
    import time
    def forward(self, x, dim):
        time.sleep(4 * torch.distributed.get_rank() * (type(x) is not torch.Tensor))
        return total(x, dim)
    Model.forward = forward
"""


@periodic
def test_a_rank_that_is_late_to_be_declined_makes_no_error(command, tmp_path):
    status, text = command("no-rule", "ops", variant(tmp_path, LATE), "--samples=1")
    assert status == 2, text


def test_a_plain_backward_that_raises_is_no_pass(command, tmp_path):
    case = variant(tmp_path, "\ntorch.library.register_autograd('own::total', lambda context, gradient: 1 / 0)")
    status, text = command("none", "ops", case)
    assert (status, "the plain backward raises ZeroDivisionError" in text) == (2, True), text


def test_a_missing_rule_for_backward_excuses_no_error_of_the_compiled_forward(command, tmp_path):
    case = variant(tmp_path, "\ntorch.library.register_fake('own::total', lambda x, dim: 1 / 0)")
    status, text = command("no-backward-rule", "ops", case, "--backend=aot_eager")
    assert (status, "error in the" in text) == (1, True), text
