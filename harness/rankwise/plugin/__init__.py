"""The pytest plugin. It loads in every pytest run, so nothing here imports torch until a `ranks` test is selected.

PYTEST_DONT_REWRITE: a parent process imports this before pytest starts, which pytest would warn of.
"""

import os

import pytest

from rankwise.plugin import marker
from rankwise.plugin.fixtures import device, mesh, rank, shared_tmp_path, world_size
from rankwise.plugin.workers import is_distributing
from rankwise.ranks.machine import BACKEND_CHOICES
from rankwise.records.errors import UsageError

__all__ = ["device", "mesh", "rank", "shared_tmp_path", "world_size"]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise", "tests on several ranks")
    group.addoption(
        "--ranks-backend",
        choices=BACKEND_CHOICES,
        default="auto",
        help="auto: NCCL when there is a GPU for every rank, else Gloo on the CPU",
    )
    group.addoption("--ranks-share-gpus", action="store_true", help="use NCCL even if ranks must share a GPU")
    group.addoption("--ranks-timeout", type=float, metavar="SECONDS", help="for markers without a timeout (300)")
    group.addoption("--ranks-seed", type=int, metavar="N", help="derive the ranks' hash seeds and random states")
    group.addoption("--ranks-spawn", action="store_true", help="start all ranks as new interpreters, not as forks")
    group.addoption("--ranks-adopt", action="store_true", help="run torch's multi-process test classes on warm ranks")
    group.addoption("--ranks-disabled", metavar="FILE", help="skip the tests in this list (or DISABLED_TESTS_FILE)")
    group.addoption("--ranks-rerun-disabled", action="store_true", help="run only the disabled tests, repeatedly")
    group.addoption("--ranks-reruns", type=int, metavar="N", help="run each test N times (with that option: 10)")
    group.addoption("--ranks-results", metavar="FILE", help="append one JSON line for each test as it ends")
    group.addoption("--ranks-resume", action="store_true", help="run only the tests that have no result in that file")
    group.addoption("--ranks-shard", metavar="I/N", help="run the I-th of N parts of the tests, counting from 1")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.pluginmanager.has_plugin(marker.RANK_SESSION):
        return
    from rankwise.plugin import controller, results
    from rankwise.plugin.adopt import without_gpus

    try:
        results.write_placeholder(early_config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None
    if without_gpus.is_asked_for(early_config.known_args_namespace):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # torch's helpers choose the device by what they see.
        without_gpus.install()
    controller.record_startup(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "ranks(N or dp=2, tp=2, timeout=SECONDS, spawn=False): run the test on that many fresh processes"
    )
    config.pluginmanager.register(marker.MarkerReader(), "rankwise-marker")
    # A rank runs pytest only for its one test.
    if config.pluginmanager.has_plugin(marker.RANK_SESSION):
        return
    from rankwise.plugin import controller, disabled, repeats, results

    try:
        _refuse_empty_values(config)
        _refuse_misread_paths(config)
        _refuse_parallel_rewrites(config)
        # Later plugins are asked first, and repeats must come before the controller.
        installed = controller.install(config)
        if config.getoption("ranks_adopt"):
            from rankwise.plugin.adopt import adopter

            adopter.install(config, installed)
        results.install(config)
        disabled.install(config)
        repeats.install(config)
    except UsageError as error:
        raise pytest.UsageError(str(error)) from None


def _refuse_empty_values(config: pytest.Config) -> None:
    for option in ("--ranks-results", "--ranks-disabled", "--ranks-shard"):
        if config.getoption(option) == "":
            raise UsageError(f"{option} is empty; is a shell variable unset?")


def _refuse_parallel_rewrites(config: pytest.Config) -> None:
    """Refuse EXPECTTEST_ACCEPT under xdist: expecttest edits by line number, and knows only its own edits."""
    if is_distributing(config) and os.environ.get("EXPECTTEST_ACCEPT"):
        raise UsageError("EXPECTTEST_ACCEPT cannot be used with -n: workers would spoil each other's edits; use -n 0")


def _refuse_misread_paths(config: pytest.Config) -> None:
    """Refuse `--option FILE` if pytest has taken FILE for a test path, and moved its rootdir for that.

    pytest picks its rootdir before it knows these options.
    """
    start = config.invocation_params.dir
    for option in ("--ranks-results", "--ranks-disabled"):
        value = config.getoption(option)
        if not value or value not in config.invocation_params.args or config.inipath:
            continue
        has_settings = any((start / name).exists() for name in ("pyproject.toml", "pytest.ini", "tox.ini"))
        resumes = option == "--ranks-results" and config.getoption("ranks_resume")
        if (start / value).exists() and config.rootpath in start.parents and (has_settings or resumes):
            raise UsageError(f"write {option}={value}: with a space, pytest moved its rootdir to {config.rootpath}")
