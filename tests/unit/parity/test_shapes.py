import pytest

from rankwise.parity.evidence.shapes import CallShapes, ShapeHistory


@pytest.mark.parametrize(
    ("all_dynamic", "calls", "reuse"),
    [
        (True, [(3, 8), (5, 8)], [False, True]),
        (False, [(3, 8), (5, 8), (7, 8)], [False, False, True]),
        (False, [(3, 8), (5, 8), (5, 9)], [False, False, False]),
        (True, [(3, 8), (1, 8), (3, 8)], [False, False, False]),
        (True, [(8, 8), (5, 8), (6, 8)], [False, False, True]),
    ],
)
def test_which_calls_must_reuse_a_graph(all_dynamic, calls, reuse):
    history = ShapeHistory(all_dynamic)
    assert [
        history.must_reuse(CallShapes((), sizes), not due) for sizes, due in zip(calls, reuse, strict=True)
    ] == reuse
