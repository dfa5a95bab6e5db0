"""Which lines of a file a test must run, for a change to that file to matter to it."""

import ast
import difflib
from collections.abc import Iterator
from typing import Any

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BLOCKS = ("body", "orelse", "finalbody")
# No tracer reports these, or they act on their whole function wherever they stand.
_OF_THE_WHOLE_FUNCTION = (ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom)


class ChangesEverything(Exception):
    """The change acts as its file is imported."""


def changed_statements(before: str, after: str) -> list[range]:
    """The lines, in `before`, of each statement that was changed, or beside which one was added."""
    try:
        old, new = ast.parse(before), ast.parse(after)
    except (SyntaxError, ValueError):
        raise ChangesEverything from None
    return list(_in_block(old.body, new.body, None, range(0)))


def _lines(first: ast.stmt, last: ast.stmt) -> range:
    return range(first.lineno, (last.end_lineno or last.lineno) + 1)


def _does_something(statement: ast.stmt) -> bool:
    is_text = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return not is_text


def _in_block(old: list[ast.stmt], new: list[ast.stmt], function: range | None, owner: range) -> Iterator[range]:
    """`function` has the lines of the function around the block, and `owner` those of the statement that holds it."""
    old, new = (list(filter(_does_something, block)) for block in (old, new))
    matcher = difflib.SequenceMatcher(None, list(map(ast.dump, old)), list(map(ast.dump, new)), autojunk=False)
    for kind, start, stop, new_start, new_stop in matcher.get_opcodes():
        removed, added = old[start:stop], new[new_start:new_stop]
        if kind == "equal":
            continue
        if list(map(_header, removed)) == list(map(_header, added)):
            for one, other in zip(removed, added, strict=True):
                yield from _within(one, other, function)
            continue
        if function is None:
            raise ChangesEverything
        near = removed or old[max(start - 1, 0) : start + 1]
        nodes = (node for statement in (*near, *added) for node in ast.walk(statement))
        if any(isinstance(node, _OF_THE_WHOLE_FUNCTION) or _only_declares(node) for node in nodes):
            yield function
        else:
            yield _lines(near[0], near[-1]) if near else owner


def _only_declares(node: ast.AST) -> bool:
    return isinstance(node, ast.AnnAssign) and node.value is None


def _header(statement: ast.stmt) -> tuple[type, list[str]]:
    """A statement without its blocks."""
    values = (value for name, value in ast.iter_fields(statement) if name not in _BLOCKS)
    parts: list[Any] = [each for value in values for each in (value if isinstance(value, list) else [value])]
    return type(statement), [ast.dump(each) if isinstance(each, ast.AST) else repr(each) for each in parts]


def _within(old: ast.stmt, new: ast.stmt, function: range | None) -> Iterator[range]:
    if isinstance(old, _FUNCTIONS):
        # From below its `def`, which runs on import.
        function = _lines(old.body[0], old)
        if _rebinds(old, new):
            yield function
    for name in _BLOCKS:
        yield from _in_block(getattr(old, name, []), getattr(new, name, []), function, _lines(old, old))


def _rebinds(old: ast.AST, new: ast.AST) -> bool:
    """Whether a name that both versions use has become a local one, or stopped being that."""
    (bound, used), (now_bound, now_used) = _names(old), _names(new)
    return bool((bound ^ now_bound) & used & now_used)


def _names(function: ast.AST) -> tuple[set[str], set[str]]:
    """The names that a function binds, and those that it reads."""
    bound, used = set[str](), set[str]()
    for node in ast.walk(function):
        if isinstance(node, ast.Name):
            (used if isinstance(node.ctx, ast.Load) else bound).add(node.id)
        elif isinstance(node, ast.arg):
            bound.add(node.arg)
        elif isinstance(node, ast.alias):
            bound.add((node.asname or node.name).partition(".")[0])
        elif isinstance(name := getattr(node, "name", None), str):
            bound.add(name)
    return bound, used
