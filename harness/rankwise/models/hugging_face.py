"""The case for `hf:NAME`."""

import importlib.util

from rankwise.parity.case import Case
from rankwise.records.errors import UsageError
from rankwise.simulation.rank import simulated_rank


def hugging_face_case(name: str, layers: int | None, shapes: tuple[tuple[int, int], ...] = ()) -> Case:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("hf: cases need transformers; install rankwise's `hf` extra")
    from rankwise.models.hf_model import HubModel

    HubModel.unsupported = UsageError
    try:
        model = HubModel(name, layers, shapes)
        model.inputs()
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load hf:{name}: {str(error).splitlines()[0]}") from error
    return Case(
        model.with_random_weights if simulated_rank() else model.build,
        model.inputs,
        parallelize=model.parallelize if model.tp_styles or model.ep_styles else None,
        build_on_meta=model.with_random_weights,
        why_no_tp=model.why_no_tp,
        applies_own_plan=bool(model.tp_styles),
    )
