"""expecttest's assertion, or a plain comparison where `make test-gpu` runs without that package."""

try:
    from expecttest import assert_expected_inline
except ImportError:

    def assert_expected_inline(actual, expected):
        assert actual == expected
