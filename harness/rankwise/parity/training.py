"""What `steps` adds to a stage: optimizer steps, and a checkpoint that must load into the plain model."""

import shutil
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict

from rankwise.internals.distributed import plain_name
from rankwise.parity.compare import Comparison, compare
from rankwise.parity.observation import Key, Observation
from rankwise.parity.rule import FULL, HALF
from rankwise.parity.stage import StageRun
from rankwise.parity.world import World
from rankwise.records.errors import UsageError


def _adamw(parameters: Iterable[torch.Tensor]) -> torch.optim.AdamW:
    # `foreach` fails on a mix of plain tensors and DTensors.
    return torch.optim.AdamW(parameters, lr=1e-3, foreach=False)


class Training:
    """The subject's optimizer. The judge takes the same step on plain tensors, from the same gradients."""

    def __init__(self, run: StageRun) -> None:
        self.run, self.world = run, run.setup.world
        trainable = [parameter for parameter in run.subject.model.parameters() if parameter.requires_grad]
        if not trainable:
            raise UsageError("steps needs a parameter that requires a gradient")
        self.optimizer = _adamw(trainable)
        weights = run.subject.weights()
        self.shadow = {name: weight.clone() for name, weight in weights.items()} if self.world.is_judge else {}
        self.shadow_optimizer = _adamw(self.shadow.values()) if self.shadow else None

    def step(self) -> Comparison:
        self.optimizer.step()
        self.run.subject.device.finish_step()
        weights = self.run.subject.weights()
        views = self.world.collect({Key("weight", name): weight for name, weight in weights.items()})
        comparison: Comparison = {}
        if self.shadow_optimizer:
            for name, weight in self.shadow.items():
                gradient = self.run.observed[Key("grad", name)]
                weight.grad = gradient.to(weight.dtype) if isinstance(gradient, torch.Tensor) else None
            self.shadow_optimizer.step()
            comparison = _match(views, [{Key("weight", name): weight for name, weight in self.shadow.items()}])
            for name, weight in self.shadow.items():
                weight.copy_(weights[name])
        self.run.adopt_weights(weights)
        return self.world.from_judge(comparison)

    def save_and_load(self) -> Comparison:
        world, subject = self.world, self.run.subject
        folder = Path(world.from_judge(tempfile.mkdtemp(prefix="rankwise-") if world.is_judge else ""))
        try:
            # Under FSDP1 the names keep the compile wrapper's part, which the recipe put there, not the user.
            state = {plain_name(name): value for name, value in get_model_state_dict(subject.model).items()}
            dcp.save(subject.device.portable(state), checkpoint_id=folder)
            _bring_files_to_judge(folder, world)
            loaded = self._load_into_plain_model(folder) if world.is_judge else {}
            # The judge's weights are every rank's, as each step has shown. Buffers may be any one rank's.
            live = subject.weights()
            buffers = world.to_judge({k.name: v for k, v in self.run.observed.items() if k.kind == "buffer"})
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        comparison: Comparison = {}
        if world.is_judge:
            states: list[dict[str, torch.Tensor | str | None]] = [{**live, **theirs} for theirs in buffers]
            peers = [{key: state[key.name] for key in loaded if key.name in state} for state in states]
            comparison = _match([{key: loaded[key] for key in peers[0]}], peers)
        return world.from_judge(comparison)

    def _load_into_plain_model(self, folder: Path) -> Observation:
        model = self.run.setup.case.new_model().cpu()
        original = model.state_dict()
        state = {plain_name(name): value for name, value in original.items()}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That it loads in a single process, as it is asked to.
            dcp.load(state, checkpoint_id=folder, no_dist=True)
        model.load_state_dict({name: state[plain_name(name)] for name in original})
        return {Key("saved", plain_name(name)): value for name, value in model.state_dict().items()}


def _match(views: list[Observation], peers: list[Observation]) -> Comparison:
    """Compare values that involve no accumulated rounding."""
    like = peers[0]
    dtypes = {key: value.dtype for key, value in like.items() if isinstance(value, torch.Tensor)}
    views = [
        {k: v.to(dtypes[k]) if isinstance(v, torch.Tensor) and k in dtypes else v for k, v in view.items()}
        for view in views
    ]
    half = {key for key, dtype in dtypes.items() if dtype in (torch.bfloat16, torch.float16)}
    comparison: Comparison = {}
    for precision, keys in ((HALF, half), (FULL, like.keys() - half)):
        own, *others = ([{k: v for k, v in seen.items() if k in keys} for seen in side] for side in (views, peers))
        each = [[peer] * len(own) for peer in others[0]]
        comparison |= compare(own, each, each[0], each[0], precision)
    return comparison


def _bring_files_to_judge(folder: Path, world: World) -> None:
    """Nodes may have no disk in common."""
    present = world.from_judge({file.name for file in folder.iterdir()})
    for files in world.to_judge(
        {file.name: file.read_bytes() for file in folder.iterdir() if file.name not in present}
    ):
        for name, content in files.items():
            (folder / name).write_bytes(content)
