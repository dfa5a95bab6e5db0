"""expecttest's assertion, or a plain comparison where `make test-gpu` runs without that package."""

import importlib.util

if importlib.util.find_spec("expecttest"):
    from expecttest import assert_expected_inline
else:

    def assert_expected_inline(actual, expected):
        assert actual == expected
