"""A Hugging Face model as it is: its own class, weights, ties and TP plan. It needs only torch and transformers."""

import inspect
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import nn

LAYER_COUNTS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers")
HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads")
# These differ from each other and from any usual head count or width, since equal sizes would share a symbol.
ROWS = 3
LENGTHS = (10, 18, 14)
# The tokens along each side of an image, where the model leaves that open.
GRID = 2


class HubModel:
    """A model on the hub or in a folder, with the hooks of a case."""

    # What it raises for something that it cannot do. A script has no `UsageError`.
    unsupported: type[Exception] = ValueError

    def __init__(self, name: str, layers: int | None, shapes: tuple[tuple[int, int], ...] = ()) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        self.name = name
        # Calls of the user's shapes are packed, as in training. The others have a padded row.
        self.shapes = shapes or tuple((ROWS, length) for length in LENGTHS)
        self.pads = not shapes
        self.downloaded = False
        self.config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        for part in self.config_parts():
            part.use_cache = False
        if layers is not None:
            self.keep_layers(layers)
        architecture = (self.config.architectures or [""])[0] or "AutoModel"
        self.model_class = getattr(transformers, architecture, transformers.AutoModel)
        with torch.device("meta"):
            on_meta: Any = self.with_random_weights()
        self.main_input = on_meta.main_input_name
        if shapes and self.main_input != "input_ids":
            raise self.unsupported(f"--shapes gives batches of tokens, and this model takes {self.main_input}")
        self.parameters = inspect.signature(on_meta.forward).parameters
        self.image_token = getattr(self.config, "image_token_id", None)
        self.tokens_per_image = self.count_image_tokens(on_meta) if self.main_input == "input_ids" else 0
        self.tp_styles, self.ep_styles = (set((plan or {}).values()) for plan in (on_meta.tp_plan, on_meta.ep_plan))

    def config_parts(self) -> list[Any]:
        parts = [self.config]
        for part in parts:
            parts += filter(None, (getattr(part, name, None) for name in part.sub_configs))
        return parts

    def keep_layers(self, layers: int) -> None:
        """Keep the first layers of each stack: an encoder, a decoder, or a stage of a convolutional network."""
        parts = self.config_parts()
        counts: list[tuple[Any, str, Any]]
        counts = [(part, name, getattr(part, name, None)) for part in parts for name in (*LAYER_COUNTS, "depths")]
        counts = [(part, name, count) for part, name, count in counts if isinstance(count, int | list | tuple)]
        if not counts:
            raise self.unsupported(
                f"--layers cannot be used: the config has none of {', '.join(LAYER_COUNTS)} or depths"
            )
        most = max(count if isinstance(count, int) else max(count) for *_, count in counts)
        if not 1 <= layers <= most:
            raise self.unsupported(f"--layers must be from 1 to the model's {most}, not {layers}")
        for part, name, count in counts:
            if name == "depths":
                part.depths = [min(depth, layers) for depth in count]
            elif not hasattr(part, "depths"):  # Beside `depths`, the other counts are of stages.
                setattr(part, name, min(count, layers))
        for part in parts:
            for name in ("layer_types", "mlp_layer_types"):
                if vars(part).get(name):
                    setattr(part, name, getattr(part, name)[:layers])

    def with_random_weights(self) -> nn.Module:
        from_config = getattr(self.model_class, "from_config", None) or self.model_class._from_config
        return cast(nn.Module, from_config(self.config, dtype=torch.float32))

    def build(self) -> nn.Module:
        folder = Path(self.name)
        if folder.is_dir() and not any([*folder.glob("*.safetensors"), *folder.glob("*.bin")]):
            return self.with_random_weights()
        options = {"config": self.config, "dtype": torch.float32, "local_files_only": self.downloaded}
        model = self.model_class.from_pretrained(self.name, **options)
        self.downloaded = True
        return cast(nn.Module, model)

    def parallelize(self, model: Any, mesh: Any) -> nn.Module:
        """Apply the model's own plans with transformers' own code, as `from_pretrained` does."""
        from transformers.distributed import DistributedConfig, expert_parallel, tensor_parallel, utils

        sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True))
        tp, ep = sizes["tp"], sizes.get("ep", 1)
        if ep > 1 and not self.ep_styles:
            raise self.unsupported("the mesh has ep > 1, but the model has no plan for experts")
        if tp * ep == 1:
            return cast(nn.Module, model)
        # It ties weights only after it has sharded them.
        for name, weight in list(model.named_parameters(remove_duplicate=False)):
            path, _, own_name = name.rpartition(".")
            setattr(model.get_submodule(path), own_name, nn.Parameter(weight.detach(), weight.requires_grad))
        # transformers spreads experts over the tp ranks too.
        config = DistributedConfig(tp_size=tp, fsdp_size=ep, ep_size=ep * tp if ep > 1 else 1)
        model._mesh_manager = utils.TransformersDeviceMesh(mesh, mesh)
        tp_plan, ep_plan, _ = model._resolve_parallel_plans(config)
        if tp > 1:
            tensor_parallel.apply_tensor_parallelism(model, mesh["tp"], tp_plan)
        if ep > 1:
            experts = mesh["ep", "tp"]._flatten() if tp > 1 else mesh["ep"]
            expert_parallel.apply_expert_parallelism(model, experts, mesh["tp"], ep_plan)
        model.tie_weights()
        return cast(nn.Module, model)

    def why_no_tp(self, degree: int) -> str:
        """Why the model cannot use so many tp ranks, as ": a reason", or else an empty string."""
        if not self.tp_styles:
            return ": the model has no TP plan"
        # That style copies a head of keys to several ranks.
        for name in HEAD_COUNTS[:1] if "unit_colwise" in self.tp_styles else HEAD_COUNTS:
            count = getattr(self.config.get_text_config(), name, None)
            if isinstance(count, int) and count % degree:
                return f": tp={degree} does not divide the model's {count} heads ({name})"
        return ""

    def inputs(self) -> list[dict[str, torch.Tensor]]:
        calls = [self.main_inputs(number) for number in range(len(self.shapes))]
        for call, (_, length) in zip(calls, self.shapes, strict=True):
            if self.config.is_encoder_decoder and hasattr(self.config.get_text_config(decoder=True), "vocab_size"):
                vocabulary = self.config.get_text_config(decoder=True).vocab_size
                call["decoder_input_ids"] = torch.randint(vocabulary, (len(call[self.main_input]), length - 1))
        return calls

    def images(self, count: int) -> dict[str, torch.Tensor]:
        """The arguments that give a language model so many images."""
        vision = self.config.vision_config
        channels = getattr(vision, "num_channels", 3)
        if "image_grid_thw" in self.parameters:  # Rows of patches, for a grid of any size.
            side = GRID * vision.spatial_merge_size
            patch = channels * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
            grids = torch.tensor([[1, side, side]] * count)
            return {"pixel_values": torch.randn(count * side**2, patch), "image_grid_thw": grids}
        return {"pixel_values": torch.randn(count, channels, vision.image_size, vision.image_size)}

    def count_image_tokens(self, on_meta: Any) -> int:
        """How many tokens stand for one image. With 0 the model gets none, and the verdict names its idle tower."""
        if self.image_token is None or not hasattr(self.config, "vision_config"):
            return 0
        if "image_grid_thw" in self.parameters:
            return GRID**2
        try:
            with torch.device("meta"):
                features = on_meta.base_model.get_image_features(**self.images(1))
            return int(getattr(features, "pooler_output", features)[0].shape[:-1].numel())
        except Exception:  # It wants its images in another form.
            return 0

    def with_images(self, text: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        """Each row begins with an image."""
        special = [self.image_token, getattr(self.config, "video_token_id", None)]
        ordinary = next(token for token in range(len(special) + 1) if token not in special)
        text = text.masked_fill(
            torch.isin(text, torch.tensor([each for each in special if each is not None])), ordinary
        )
        image = torch.full((len(text), self.tokens_per_image), cast(int, self.image_token))
        tokens = torch.cat([image, text], 1)
        call = {"input_ids": tokens, "attention_mask": torch.cat([torch.ones_like(image), mask], 1)}
        kinds = [name for name in ("mm_token_type_ids", "token_type_ids") if name in self.parameters]
        return call | self.images(len(text)) | {name: tokens.eq(image[0, 0]).long() for name in kinds[:1]}

    def main_inputs(self, number: int) -> dict[str, torch.Tensor]:
        config, (rows, length) = self.config, self.shapes[number]
        if self.main_input == "input_ids":
            tokens = torch.randint(config.get_text_config().vocab_size, (rows, length))
            mask = torch.ones_like(tokens)
            if self.pads:
                mask[-1, int(torch.randint(2, length, ())) :] = 0
            return (
                self.with_images(tokens, mask)
                if self.tokens_per_image
                else {"input_ids": tokens, "attention_mask": mask}
            )
        if self.main_input == "pixel_values":
            vision = getattr(config, "encoder", config)
            side, channels = getattr(vision, "image_size", 64), getattr(vision, "num_channels", 3)
            return {"pixel_values": torch.randn((2, 5, 4)[number], channels, side, side)}
        if self.main_input == "input_values":  # A waveform, at 320 samples for each position.
            return {"input_values": torch.randn(ROWS, 320 * (length + 1))}
        if self.main_input == "input_features" and hasattr(config, "num_mel_bins"):
            # Whisper takes exactly this many frames, so one row is already a long sequence.
            return {"input_features": torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)}
        raise self.unsupported(f"hf: makes token, image and speech inputs, not {self.main_input}; write a case file")
