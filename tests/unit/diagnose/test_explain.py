"""`explain` against a stand-in for the ranks, in which one decomposition is wrong under tensor parallelism."""

from types import SimpleNamespace

from expecttest import assert_expected_inline

from rankwise.diagnose.explain import Explainer
from rankwise.diagnose.explanation import Explanation
from rankwise.diagnose.trials import CheckConfig, Trials
from rankwise.diagnose.work import Locate
from rankwise.internals.compiler_parts import Part
from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Location, Proof, Verdict
from rankwise.runner.source import CaseSource

PARTS = [Part("decomposition", f"aten.{name}.default") for name in ("gelu", "silu", "tanh")]


def call(source, recipe, work, timeout):
    if isinstance(work, Locate):
        return Location("body.4", "backward", "case.py:7")
    decomposes = recipe.backend not in ("eager", "aot_eager") and PARTS[1] not in work.switched_off
    if not (decomposes and "tp" in dict(recipe.shape.axes)):
        return Verdict("pass")
    finding = Finding(TensorKind.GRAD, "w", (0,), Reason.ALL_ZERO)
    proof = Proof(calls=len(source.calls) or 3)
    return Verdict(
        "mismatch", "compiled", call=1, findings=(finding,), proof=proof, recipe=recipe.as_json(), torch="2.0"
    )


def test_it_finds_the_backend_the_features_and_the_part():
    trials = Trials(SimpleNamespace(call=call, progress=lambda text: None, timeout=1, messages=PARTS), budget=600)
    config = CheckConfig(CaseSource("case.py"), Recipe.of(mesh="dp=2,tp=4"))
    found = Explanation(config, trials.first(config), config)
    Explainer(trials, found).run()
    assert (found.first_bad_backend, found.culprit) == ("aot_eager_decomp_partition", PARTS[1])
    assert (found.needed, str(found.smallest.recipe.mesh)) == (["tensor parallelism"], "tp=2")
    assert found.dropped == [
        "data parallelism",
        "more than two tp ranks",
        "checkpointing",
        "dynamic shapes",
        "the other calls",
    ]
    sections = dict(found.sections())
    assert_expected_inline(
        "\n".join(sections[title] for title in ("backends", "where", "passes today")),
        """\
eager                       pass
aot_eager                   pass
aot_eager_decomp_partition  mismatch   <- first bad backend
inductor                    mismatch
first wrong: the backward of module body.4, case.py:7
rankwise check case.py --mesh dp=2,tp=4 --backend aot_eager""",
    )
