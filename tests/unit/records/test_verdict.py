"""The layout of a verdict's text is pinned here."""

from dataclasses import dataclass, replace

from expecttest import assert_expected_inline

from rankwise.records.findings import Finding, Reason, TensorKind
from rankwise.records.patterns import LaterCall
from rankwise.records.verdict import Proof, Verdict

CLOSE = Finding(TensorKind.GRAD, "w", (), error=3e-7, allowed=1e-5, noise=2e-7)
SCALED = replace(CLOSE, ranks=(0, 1), reason=Reason.SCALED, error=1e-3, factor=1.001)
COMMON = {"recipe": {"mesh": "dp=2", "backend": "aot_eager"}, "torch": "2.13.0", "ranks_backend": "gloo"}


def test_a_pass():
    proof = Proof(3, 48, graphs=2, symbolic_dims=1, dynamic_shapes="proven", tp_parameters=4, recomputed=True)
    verdict = Verdict("pass", proof=replace(proof, worst=CLOSE), too_noisy=("grad b",), notes=("a note",), **COMMON)
    assert_expected_inline(
        str(verdict),
        """\
pass on torch 2.13.0, mesh dp=2, gloo
  48 tensors compared in 3 calls
  closest to its limit: grad w   error 3.0e-07   allowed 1.0e-05   (eager: 2.0e-07)
  graphs executed: 2 (aot_eager); graph breaks: 0; symbolic dimensions: 1; dynamic shapes: proven
  4 parameters are DTensors on tp; activations were recomputed
  too noisy to rule out a small error: grad b
  a note""",
    )


def test_a_mismatch():
    found = {"findings": (SCALED,) * 5, "patterns": (LaterCall(1),), "warnings": ("a warning",), "ranks": (0, 1)}
    verdict = Verdict("mismatch", "compiled", "call 2 of 3", ignored=("buffer counts",), **found, **COMMON)
    assert_expected_inline(
        str(verdict),
        """\
mismatch in the compiled stage (aot_eager), call 2 of 3, ranks 0-1
  the first call agreed: is something kept from one call to the next?
  grad w   error 1.0e-03   allowed 1.0e-05   (eager: 2.0e-07)   is scaled by 1.001
  grad w   error 1.0e-03   allowed 1.0e-05   (eager: 2.0e-07)   is scaled by 1.001
  grad w   error 1.0e-03   allowed 1.0e-05   (eager: 2.0e-07)   is scaled by 1.001
  grad w   error 1.0e-03   allowed 1.0e-05   (eager: 2.0e-07)   is scaled by 1.001
  and 1 more; the outputs agree
  torch warned: a warning
  ignored: buffer counts""",
    )


def test_a_subclass_may_add_fields_and_word_its_own_pass():
    @dataclass(frozen=True)
    class Longer(Verdict):
        runs: tuple[str, ...] = ()

        def pass_lines(self):
            return list(self.runs)

    verdict = Longer("pass", runs=("as given",), **COMMON)
    assert (verdict.as_json()["runs"], str(verdict).splitlines()[1:]) == (("as given",), ["  as given"])
