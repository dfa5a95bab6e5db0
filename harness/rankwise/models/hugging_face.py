"""A case for a Hugging Face model, as it is: its own weights, ties and TP plan."""

import fnmatch
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel

from rankwise.parity.case import Case
from rankwise.records.errors import UsageError

_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
}
_LAYER_COUNTS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
# Unlike each other and any usual head count or width, since equal sizes would share a symbol.
_ROWS, _LENGTHS = 3, (10, 18, 14)


def hugging_face_case(name: str, layers: int | None, use_plan: bool) -> Case:
    if importlib.util.find_spec("transformers") is None:
        raise UsageError("hf: cases need transformers; install rankwise's `hf` extra")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot load hf:{name}: {str(error).splitlines()[0]}") from error
    _cut_down(config, layers)
    config.use_cache = False
    kind = getattr(transformers, (config.architectures or [""])[0] or "AutoModel", transformers.AutoModel)
    from_config = getattr(kind, "from_config", None) or kind._from_config
    has_weights = not Path(name).is_dir() or any(Path(name).glob("*.safetensors")) or any(Path(name).glob("*.bin"))
    loaded: list[bool] = []

    def build() -> nn.Module:
        if has_weights:
            model = kind.from_pretrained(name, config=config, dtype=torch.float32, local_files_only=bool(loaded))
            loaded.append(True)
        else:
            model = from_config(config, dtype=torch.float32)
        return cast(nn.Module, model)

    with torch.device("meta"):
        outline = from_config(config)
    return Case(build, lambda: _inputs(config, outline.main_input_name), _tp_plan(outline) if use_plan else None)


def _cut_down(config: Any, layers: int | None) -> None:
    if layers is None:
        return
    counts = {name: count for name in _LAYER_COUNTS if isinstance(count := getattr(config, name, None), int)}
    if not counts or not 1 <= layers <= max(counts.values()):
        raise UsageError(f"--layers must be from 1 to the model's {max(counts.values(), default=0)}, not {layers}")
    for name, count in counts.items():
        setattr(config, name, min(count, layers))
    if vars(config).get("layer_types"):
        config.layer_types = config.layer_types[:layers]


def _tp_plan(model: Any) -> dict[str, ParallelStyle]:
    # The model's plan, not the config's, whose names lack the base model's prefix.
    modules = [name for name, _ in model.named_modules()]
    plan = {key: style for key, style in (model._tp_plan or {}).items() if fnmatch.filter(modules, key)}
    if unknown := sorted(set(plan.values()) - _STYLES.keys()):
        raise UsageError(f"the model's TP plan has styles that torch lacks ({', '.join(unknown)}); use --mesh dp=2")
    return {key: _STYLES[style]() for key, style in plan.items()}


def _inputs(config: Any, main_input: str) -> list[dict[str, torch.Tensor]]:
    if main_input == "pixel_values":
        side, channels = getattr(config, "image_size", 64), getattr(config, "num_channels", 3)
        return [{"pixel_values": torch.randn(rows, channels, side, side)} for rows in (2, 5, 4)]
    if main_input != "input_ids":
        raise UsageError(f"hf: makes token and image inputs, not {main_input}; write a case file for this model")
    calls = []
    for length in _LENGTHS:
        tokens = torch.randint(config.get_text_config().vocab_size, (_ROWS, length))
        mask = torch.ones_like(tokens)
        mask[-1, int(torch.randint(2, length, ())) :] = 0
        calls.append({"input_ids": tokens, "attention_mask": mask})
        if config.is_encoder_decoder:
            calls[-1]["decoder_input_ids"] = tokens[:, 1:].clone()
    return calls
