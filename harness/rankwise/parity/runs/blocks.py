"""Find a model's repeated blocks: the units that are recomputed, compiled and sharded."""

from collections.abc import Callable, Iterator

from torch import nn

from rankwise.internals.distributed import class_as_built


def blocks(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module, str]]:
    """Each block's path, its container and its name there: the children of the outermost containers of blocks."""
    children = {name: child for name, child in model.named_modules(remove_duplicate=False) if name and "." not in name}
    holds_blocks = isinstance(model, nn.ModuleList) or _is_dict_of_blocks(model)
    for name, child in children.items():
        if holds_blocks and getattr(child.forward, "__func__", None) is not nn.Module.forward:
            yield prefix + name, model, name
        else:
            yield from blocks(child, f"{prefix}{name}.")


def _is_dict_of_blocks(module: nn.Module) -> bool:
    """Whether it is a dict of modules of one class. A mixed one, such as nanoGPT's `transformer`, only gives names."""
    if not isinstance(module, nn.ModuleDict):
        return False
    return len({class_as_built(child) for child in module.children()}) == 1


def replace_blocks(model: nn.Module, wrap: Callable[[str, nn.Module], nn.Module]) -> None:
    """Replace each block with its wrapper. A block that appears twice is wrapped once."""
    wrapped: dict[nn.Module, nn.Module] = {}
    for path, owner, name in list(blocks(model)):
        block = owner.get_submodule(name)
        if block not in wrapped:
            wrapped[block] = wrap(path, block)
            wrapped[wrapped[block]] = wrapped[block]
        owner.register_module(name, wrapped[block])
