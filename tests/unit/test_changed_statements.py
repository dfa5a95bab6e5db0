"""Which lines a test must run, for a change to matter to it."""

import pytest

from rankwise.revisions.changes import ChangesEverything, changed_statements

SOURCE = '''\
LIMIT = 3
class Shape:
    def area(self, scale=1):
        """The area."""
        if scale > LIMIT:
            total = max(
                scale, 2)
            return total
        try:
            width = self.width
        except KeyError:
            width = 0
        return width
'''
WHOLE_FUNCTION = set(range(4, 14))


def lines_for(old, new):
    assert old in SOURCE
    return {line for lines in changed_statements(SOURCE, SOURCE.replace(old, new)) for line in lines}


@pytest.mark.parametrize(
    ("old", "new", "lines"),
    [
        ("scale, 2)", "scale, 3)", {6, 7}),
        ("The area.", "Other words.", set()),
        ("return width", "return width  # A comment.", set()),
        ("scale > LIMIT", "scale >= LIMIT", {5, 6, 7, 8}),
        ("            return total\n", "", {8}),
        ("            return total", "            total += 1\n            return total", {6, 7, 8}),
        (
            "            return total\n",
            "            return total\n        else:\n            scale = 2\n",
            {5, 6, 7, 8},
        ),
        ("KeyError", "AttributeError", {9, 10, 11, 12}),
        ("return total", "yield total", WHOLE_FUNCTION),
        ("return total", "LIMIT = total", WHOLE_FUNCTION),
    ],
)
def test_a_change_within_a_function(old, new, lines):
    assert lines_for(old, new) == lines


@pytest.mark.parametrize(
    ("old", "new"),
    [("LIMIT = 3", "LIMIT = 4"), ("scale=1", "scale=2"), ("    def", "    @staticmethod\n    def"), ("try:", "try")],
)
def test_a_change_that_acts_on_import(old, new):
    with pytest.raises(ChangesEverything):
        lines_for(old, new)
