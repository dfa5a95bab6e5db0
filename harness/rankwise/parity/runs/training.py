"""What `steps` adds to a stage: optimizer steps, and a checkpoint that must load into the plain model."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from rankwise.capture import live
from rankwise.internals.distributed import plain_name, reshard, snapshot, without_checkpoint_log
from rankwise.judge.shard import Key, Place, Shard, Value
from rankwise.parity.errors import model_code
from rankwise.parity.runs.model import ModelRun
from rankwise.parity.storage.scratch import Scratch, writing
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind

_SENT_AT_ONCE = 1 << 26


def adamw(parameters: Iterable[torch.Tensor]) -> torch.optim.AdamW:
    # `foreach` fails on a mix of plain tensors and DTensors.
    return torch.optim.AdamW(parameters, lr=1e-3, foreach=False)


def trainable_parameters(model: nn.Module) -> list[nn.Parameter]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise UsageError("steps needs a parameter that requires a gradient")
    return trainable


class PlainOptimizer:
    """The same optimizer, on plain copies of some shards of the weights."""

    def __init__(self, weights: Sequence[Shard]) -> None:
        self.shards = {
            shard.place: replace(shard, values=shard.values.to("cpu", copy=True))
            for shard in weights
            if isinstance(shard.values, torch.Tensor)
        }
        self._optimizers = {place: adamw([shard.values]) for place, shard in self.shards.items()}  # type: ignore[list-item]

    def step(self, gradients: Iterable[Shard]) -> dict[Place, Shard]:
        """Step each weight that has one of the gradients, and give all weights."""
        for gradient in gradients:
            optimizer = self._optimizers.get((Key(TensorKind.WEIGHT, gradient.key.name), gradient.box))
            if optimizer and gradient.key.kind == TensorKind.GRAD and isinstance(gradient.values, torch.Tensor):
                (weight,) = optimizer.param_groups[0]["params"]
                weight.grad = gradient.values.cpu().to(weight.dtype)
                optimizer.step()
                weight.grad = None
        return self.shards

    def load_weights(self, weights: Sequence[Shard]) -> None:
        """Take the model's own weights, so that rounding does not add up over the steps."""
        for shard in weights:
            own = self.shards.get(shard.place)
            if own and isinstance(own.values, torch.Tensor) and isinstance(shard.values, torch.Tensor):
                own.values.copy_(shard.values.cpu())


def current_weights(run: ModelRun) -> list[Shard]:
    with model_code():
        reshard(run.model)
        return run.placed(live.weights(live.local_parameters(run.model)))


def save(run: ModelRun, scratch: Scratch) -> Path:
    """Save a checkpoint, and give its folder. Rank 0 gets all files, even with no disk in common. A collective."""
    folder = scratch.new_folder()
    with model_code(), without_checkpoint_log():
        # Under FSDP1 the names keep the compile wrapper's part, which the recipe put there, not the user.
        state = {plain_name(name): value for name, value in get_model_state_dict(run.model).items()}
        dcp.save(run.device.portable(state), checkpoint_id=folder)
    _send_files_to_rank_0(folder, scratch)
    return folder


def _send_files_to_rank_0(folder: Path, scratch: Scratch) -> None:
    world = scratch.world
    sends = scratch.owns_folder and not world.is_rank_0
    own_sizes = {file.name: file.stat().st_size for file in folder.iterdir()} if sends else {}
    for sender, sizes in enumerate(world.all_gather(own_sizes)):
        for name, size in sizes.items():
            for start in range(0, size, _SENT_AT_ONCE):
                parts = world.gather(_read_part(folder / name, start) if sender == world.rank else b"")
                if world.is_rank_0:
                    with writing(), (folder / name).open("ab") as target:
                        target.write(parts[sender])


def _read_part(path: Path, start: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(_SENT_AT_ONCE)


def load(model: nn.Module, folder: Path) -> Mapping[str, Value]:
    """The state of a plain model after it has loaded the checkpoint."""
    with model_code(), without_checkpoint_log():
        original = model.state_dict()
        state = {plain_name(name): value for name, value in original.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it loads in a single process, as it is asked to.
            dcp.load(state, checkpoint_id=folder, no_dist=True)
        model.load_state_dict({name: state[plain_name(name)] for name in original})
        loaded = model.state_dict().items()
    return {plain_name(name): snapshot(value) for name, value in loaded if isinstance(value, torch.Tensor)}
