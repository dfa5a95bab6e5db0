"""Find the script's models, and give their parts the names that they have without any wrapper."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from rankwise.internals import training
from rankwise.internals.distributed import class_as_built, has_fsdp1, plain_name


def _is_wrapper(module: nn.Module) -> bool:
    """Whether it holds the model as `module`, a name that could also be the user's own."""
    is_deepspeed = any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)
    return is_deepspeed or isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel)


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}".strip(".")


@dataclass(frozen=True, eq=False)
class Model:
    """An outermost module."""

    root: nn.Module
    # Empty for a trained model, unless an earlier one has parameters of the same names.
    prefix: str = ""
    is_trained: bool = True

    def walk(self) -> Iterator[tuple[str, str, nn.Module]]:
        """Every module, after its path and its plain name. A wrapper comes before what it wraps, under one name."""

        def below(module: nn.Module, path: str, name: str) -> Iterator[tuple[str, str, nn.Module]]:
            yield path, name, module
            for own, child in training.children(module).items():
                is_wrapped = not plain_name(own) or (own == "module" and _is_wrapper(module))
                yield from below(child, _joined(path, own), name if is_wrapped else _joined(name, own))

        return below(self.root, "", self.prefix)

    def modules(self) -> dict[str, nn.Module]:
        """Each module by its plain name, without its wrappers."""
        return {name: module for _, name, module in self.walk()}

    @functools.cached_property
    def has_fsdp1(self) -> bool:
        return has_fsdp1(self.root)

    @functools.cached_property
    def _names(self) -> dict[str, str]:
        return {path: name for path, name, _ in self.walk()}

    def plain(self, path: str) -> str:
        """The plain name of the module or the tensor at a path below the root."""
        if path in self._names:
            return self._names[path]
        parent, _, own = path.rpartition(".")
        return _joined(self._names[parent], own)

    def parameters(self) -> dict[torch.Tensor, list[str]]:
        names: dict[torch.Tensor, list[str]] = {}
        for _, name, module in self.walk():
            for own, parameter in training.own_parameters(module).items():
                if not isinstance(parameter, nn.UninitializedParameter):
                    names.setdefault(parameter, []).append(_joined(name, own))
        return names

    def buffers(self, only_persistent: bool = False) -> dict[str, torch.Tensor]:
        found = {}
        for _, name, module in self.walk():
            for own, buffer in training.own_buffers(module, only_persistent).items():
                if not buffer.is_meta:
                    found[_joined(name, own)] = buffer
        return found


def outermost(modules: Sequence[nn.Module]) -> list[nn.Module]:
    """The modules that have parameters with values, and are no part of another."""
    inner = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in inner and not isinstance(module, torch.fx.GraphModule)]
    return [root for root in roots if any(not parameter.is_meta for parameter in root.parameters())]


def find_models(roots: Sequence[nn.Module], optimized: Mapping[int, int]) -> list[Model]:
    """The trained models, and then the others. `optimized` gives a parameter's position in the optimizers by its id."""
    covered: set[int] = set()

    def trained(root: nn.Module) -> set[int]:
        return {id(each) for each in root.parameters() if id(each) in optimized or each.grad is not None} - covered

    chosen: list[tuple[int, nn.Module]] = []
    for root in sorted(roots, key=lambda root: (-len(trained(root)), -len(list(root.modules())))):
        if own := trained(root):
            chosen.append((min(optimized.get(each, len(optimized)) for each in own), root))
            covered.update(map(id, root.parameters()))

    models: list[Model] = []
    taken: set[str] = set()
    for _, root in sorted(chosen, key=lambda pair: pair[0]):
        clashes = any(taken.intersection(names) for names in Model(root).parameters().values())
        models.append(Model(root, f"model{len(models) + 1}" if clashes else ""))
        taken.update(name for names in models[-1].parameters().values() for name in names)
    return models + _other_models([root for root in roots if covered.isdisjoint(map(id, root.parameters()))])


def _other_models(roots: Sequence[nn.Module]) -> list[Model]:
    """Each is named by its class, as in `<AveragedModel>`, and numbered by its age if there are several."""
    kinds = [class_as_built(Model(root).modules()[""]).__name__ for root in roots]
    seen: Counter[str] = Counter()
    models = []
    for kind, root in zip(kinds, roots, strict=True):
        seen[kind] += 1
        number = f" {seen[kind]} of {kinds.count(kind)}" if kinds.count(kind) > 1 else ""
        models.append(Model(root, f"<{kind}{number}>", is_trained=False))
    return models
