"""The version of the torch in use, for code that differs between releases."""


def torch_is_at_least(release: str) -> bool:
    """Whether torch is this release, such as `2.16`, or a later one. A nightly counts as the release it leads to."""
    import torch

    return _major_and_minor(torch.__version__) >= _major_and_minor(release)


def _major_and_minor(version: str) -> list[int]:
    return [int(number) for number in version.split(".")[:2]]
