"""One-line changes to a source file: a flipped comparison, a dropped statement, a changed constant."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass

_FLIPPED: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Eq: ast.NotEq,
    ast.Lt: ast.GtE,
    ast.Gt: ast.LtE,
    ast.Is: ast.IsNot,
    ast.In: ast.NotIn,
}
_FLIPPED |= {after: before for before, after in _FLIPPED.items()}


@dataclass(frozen=True)
class Mutant:
    """`file` is a path such as torch/utils/checkpoint.py. The statement that changes begins in line `statement`."""

    file: str
    statement: int
    line: int
    old: str
    new: str

    def applied_to(self, source: str) -> str:
        lines = source.splitlines(keepends=True)
        return "".join([*lines[: self.line - 1], f"{self.new}\n", *lines[self.line :]])

    def __str__(self) -> str:
        return f"{self.file}:{self.line}\n    - {self.old.strip()}\n    + {self.new.strip()}"


def mutants_of(file: str, source: str) -> list[Mutant]:
    """Only inside functions: a change elsewhere mostly breaks the import, which any test would catch."""
    lines, found = source.splitlines(), dict[Mutant, None]()
    for function in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)):
        for statement in (node for part in function.body for node in ast.walk(part) if isinstance(node, ast.stmt)):
            for node, text in _changes(statement):
                if node.lineno == node.end_lineno:
                    old = lines[node.lineno - 1].encode()  # Columns count bytes.
                    new = old[: node.col_offset] + text.encode() + old[node.end_col_offset :]
                    found[Mutant(file, statement.lineno, node.lineno, old.decode(), new.decode())] = None
    return list(found)


def _changes(statement: ast.stmt) -> Iterator[tuple[ast.stmt | ast.expr, str]]:
    is_call = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    if is_call or isinstance(statement, ast.Assign | ast.AugAssign | ast.Return | ast.Continue | ast.Break):
        yield statement, "pass"
    # The words of an error are no result.
    if isinstance(statement, ast.Raise | ast.FunctionDef):
        return
    own = [child for child in ast.iter_child_nodes(statement) if isinstance(child, ast.expr | ast.withitem)]
    for node in (node for child in own for node in ast.walk(child)):
        if isinstance(node, ast.Compare) and (flipped := _FLIPPED.get(type(node.ops[0]))):
            yield node, ast.unparse(ast.Compare(node.left, [flipped(), *node.ops[1:]], node.comparators))
        elif isinstance(node, ast.Constant) and isinstance(node.value, bool):
            yield node, str(not node.value)
        elif isinstance(node, ast.Constant) and isinstance(node.value, int):
            yield node, str(node.value + 1)
