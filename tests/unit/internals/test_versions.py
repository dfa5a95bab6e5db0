import pytest
import torch

from rankwise.internals.versions import torch_is_at_least


@pytest.mark.parametrize(
    ("version", "expected"),
    [("2.9.1", False), ("2.15.1+cpu", False), ("2.16.0a0+git1234567", True), ("2.16.0", True), ("3.0.0", True)],
)
def test_a_nightly_counts_as_its_release(monkeypatch, version, expected):
    monkeypatch.setattr(torch, "__version__", version)
    assert torch_is_at_least("2.16") is expected
