"""The case for `hf:NAME`."""

import importlib.util

from rankwise.parity.case import Case
from rankwise.records.errors import UsageError
from rankwise.simulation.rank import simulated_rank


def hugging_face_case(name: str, layers: int | None, shapes: tuple[tuple[int, int], ...] = ()) -> Case:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("hf: cases need transformers; install rankwise's `hf` extra")
    from rankwise.models.hf_model import HubModel, Unsupported

    try:
        model = HubModel(name, layers, shapes)
        model.inputs()
    except Unsupported as error:
        raise UsageError(str(error)) from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load hf:{name}: {str(error).splitlines()[0]}") from error
    plan = None if model.why_no_tp(1) else model.tp_plan()
    build = model.with_random_weights if simulated_rank() else model.build
    return Case(build, model.inputs, plan, build_on_meta=model.with_random_weights, why_no_tp=model.why_no_tp)
