"""The case for `hf:NAME`."""

import importlib.util

from rankwise.parity.case import Case
from rankwise.records.errors import UsageError


def hugging_face_case(name: str, layers: int | None) -> Case:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("hf: cases need transformers; install rankwise's `hf` extra")
    from rankwise.models.hf_model import HubModel, Unsupported

    try:
        model = HubModel(name, layers)
        model.inputs()
    except Unsupported as error:
        raise UsageError(str(error)) from None
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load hf:{name}: {str(error).splitlines()[0]}") from error
    plan = None if model.why_no_tp(1) else model.tp_plan()
    return Case(model.build, model.inputs, plan, build_on_meta=model.with_random_weights, why_no_tp=model.why_no_tp)
