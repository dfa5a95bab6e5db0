"""Where an operator's samples come from: torch's OpInfo table, or a case file."""

import contextlib
import difflib
from dataclasses import replace

import torch

from rankwise.internals import opinfo
from rankwise.operators.options import is_case
from rankwise.operators.single.plain import NAMESPACES, function_of, plain_result
from rankwise.operators.single.sample import Code, NoSourceText, Sample
from rankwise.parity.case import BUILD_SEED, seed_all, split_call
from rankwise.parity.errors import describe_error
from rankwise.parity.runs.devices import Device
from rankwise.records.errors import UsageError
from rankwise.runner.source import CaseSource

# A larger sample finds nothing more, and the cost of DTensor's search for a strategy can pass for a hang.
MAX_ELEMENTS = 20_000
MAX_TENSORS = 8
_CPU = torch.device("cpu")


def operator_names(asked: list[str]) -> list[str]:
    """The names that were asked for, if all exist. With none asked for, all of OpInfo's."""
    table = opinfo.entries()
    known = {name for entry in table for name in (entry.name, entry.full_name)}
    for name in asked:
        if name not in known and not is_case(name):
            close = [each for each in sorted(known) if each.endswith(f".{name}") or f"torch.{each}" == name]
            close = close or difflib.get_close_matches(name, known)
            raise UsageError(f"OpInfo has no operator {name!r}" + (f"; try {', '.join(close)}" if close else ""))
    return asked or sorted({entry.name for entry in table})


def samples_of(name: str, seed: int, device: torch.device = _CPU) -> tuple[list[Sample], bool]:
    """The samples, and whether other arguments may be tried on them."""
    if is_case(name):
        samples = _of_case(CaseSource(name), device)
        # Without the CPU to try them on first, other sizes and arguments could end the CUDA context.
        return samples, not any(sample.needs_gpu for sample in samples)
    rows = [entry for entry in opinfo.entries() if name in (entry.name, entry.full_name)]
    seed_all(seed)
    return [sample for entry in rows for sample in _of_entry(entry)], rows[0].checks_its_arguments


def _of_entry(entry: opinfo.OperatorEntry) -> list[Sample]:
    """An entry's samples. They call the operator by its public name, if that does the same."""
    samples = []
    for args, kwargs in entry.calls():
        kwargs.pop("device", None)
        with contextlib.suppress(NoSourceText):
            sample = Sample.of("function", args, kwargs, prelude=entry.prelude)
            if 0 < len(sample.tensors) <= MAX_TENSORS and all(0 < t.numel() <= MAX_ELEMENTS for t in sample.tensors):
                samples.append(replace(sample, has_defined_values=entry.has_defined_values))
    for callee in entry.public_names():
        public = [replace(sample, callee=callee, prelude=()) for sample in samples]
        if all(map(_alike, samples[:3], public)):
            return public
    return samples


def _alike(first: Sample, second: Sample) -> bool:
    """Whether two samples give the same result."""
    one, other = plain_result(first, _CPU), plain_result(second, _CPU)
    if not one or not other:
        return one is other
    if one.draws or not first.has_defined_values:
        return True
    try:
        tensors = ([v for v in each.forward.values() if isinstance(v, torch.Tensor)] for each in (one, other))
        torch.testing.assert_close(*tensors, equal_nan=True)
    except AssertionError:
        return False
    return True


def _of_case(source: CaseSource, device: torch.device) -> list[Sample]:
    """A sample for each call of a case. The model's parameters and buffers are inputs like any other."""
    case = source.load()
    model = case.new_model()
    state = model.state_dict(keep_vars=True)
    persistent = set(map(id, state.values()))
    state.update({name: buffer for name, buffer in model.named_buffers() if id(buffer) not in persistent})
    path = source.path.absolute()
    prelude = (
        "import runpy, sys",
        f"sys.path.insert(0, {str(path.parent)!r})",
        f"torch.manual_seed({BUILD_SEED})",
        f'model = runpy.run_path({str(path)!r})["build"]()',
    )
    # A case may define an operator, which torch allows only once in a process.
    NAMESPACES[prelude] = {"torch": torch, "model": case.new_model()}
    samples = []
    for number, call in enumerate(case.new_calls(0), 1):
        args, kwargs = split_call(call)
        callee = "model"
        if state:
            callee = "torch.func.functional_call"
            args, kwargs = (Code("model"), dict(state), args, kwargs), {}
        try:
            sample = _tried(Sample.of(callee, args, kwargs, prelude=prelude), device)
        except NoSourceText as error:
            raise UsageError(f"{source.name}, call {number}: ops cannot pass a {error} as an argument") from None
        except Exception as error:
            what = describe_error(error).splitlines()[0]
            raise UsageError(f"{source.name}, call {number} fails on plain tensors: {what}") from None
        if not sample.tensors:
            raise UsageError(f"{source.name}, call {number} has no tensor to place")
        expected = plain_result(sample, device if sample.needs_gpu else _CPU)
        samples.append(replace(sample, randomness_off=bool(expected and expected.draws)))
    return samples


def _tried(sample: Sample, device: torch.device) -> Sample:
    """Make the call on the CPU, and if it fails there, on the ranks' GPU."""
    function = function_of(sample)
    try:
        function(*(tensor.clone() for tensor in sample.tensors))
    except Exception:
        if device == _CPU:
            raise
        function(*(tensor.to(device) for tensor in sample.tensors))
        Device(device).synchronize()
        return replace(sample, needs_gpu=True)
    return sample
