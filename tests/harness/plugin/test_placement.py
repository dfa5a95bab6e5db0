import pytest

from commands import torchrun, two_nodes
from junit import read_outcomes

ONE_TEST = """
    import pytest, torch, torch.distributed as dist

    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("expected", [2, 3])
    def test_sum(expected):
        total = torch.ones(1)
        dist.all_reduce(total)
        print("summed")
        assert total.item() == expected
"""


@pytest.mark.parametrize(
    "workers", [[], pytest.param(["-n", "2"], marks=pytest.mark.periodic)], ids=["serial", "xdist"]
)
def test_nccl_without_gpus_is_an_error(pytester, monkeypatch, workers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makepyfile(ONE_TEST)
    result = pytester.runpytest_subprocess("--ranks-backend=nccl", *workers)
    result.stderr.fnmatch_lines(["*nccl needs one GPU per rank*no GPU visible*"])
    assert result.ret == pytest.ExitCode.USAGE_ERROR


@pytest.mark.periodic
def test_ranks_start_as_new_interpreters_when_a_library_initialises_cuda(pytester, monkeypatch):
    library = "import os, torch\ntorch.cuda.is_initialized = lambda: 'LOCAL_WORLD_SIZE' not in os.environ"
    pytester.makepyfile(ONE_TEST, **{"site-packages/eager": library})
    pytester.makeconftest("import eager")
    monkeypatch.setenv("PYTHONPATH", str(pytester.path / "site-packages"), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = pytester.runpytest_subprocess("--junitxml=out.xml", "--ranks-backend=gloo")
    result.stdout.fnmatch_lines(["*rank 1*", "summed", "rankwise: *new interpreters*a library has initialised CUDA"])
    result.assert_outcomes(passed=1, failed=1)
    assert result.stdout.str().count("test session starts") == 1


@pytest.fixture
def launched_tests(pytester, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pytester.makepyfile("""
        import os, psutil, pytest, torch, torch.distributed as dist

        @pytest.mark.ranks(dp=2, tp=2)
        def test_good_on_all(mesh, rank):
            nodes = [None] * 4
            dist.all_gather_object(nodes, os.environ["GROUP_RANK"])
            assert nodes == ["0", "0", "1", "1"]
            on_port = [c for c in psutil.net_connections() if c.laddr.port == int(os.environ["MASTER_PORT"])]
            assert {c.laddr.ip for c in on_port if c.status == "LISTEN"} == {"127.0.0.1"}

        @pytest.mark.ranks(3)
        def test_good_on_fewer(world_size, rank):
            assert (world_size, os.environ["GROUP_RANK"]) == (3, str(rank // 2))

        def test_good_without_marker():
            with open("once", "a") as file:
                file.write("ran")

        @pytest.mark.ranks(4)
        def test_crash_on_second_node(rank):
            if rank == 3:
                os.abort()
            dist.barrier()

        @pytest.mark.ranks(8)
        def test_needs_more():
            raise AssertionError
    """)


def test_torchrun_gives_one_report_and_fails_on_every_node(pytester, launched_tests, descendants):
    first, second = two_nodes("pytest", "--junitxml=out.xml", "--ranks-backend=gloo")
    outcomes = read_outcomes(pytester.path / "out.xml")
    assert [kind for kind, _ in outcomes.values()] == ["passed", "passed", "passed", "failure", "error"]
    assert "rank 3 died of SIGABRT" in outcomes["test_crash_on_second_node"][1]
    assert "needs 8 ranks, but torchrun launched only 4" in outcomes["test_needs_more"][1]
    assert (pytester.path / "once").read_text() == "ran"
    assert first.stdout.count("1 failed, 3 passed, 1 error") == 1
    assert second.stdout == ""
    assert (first.returncode, second.returncode) == (1, 1)
    assert descendants.left_after(3) == []


@pytest.mark.periodic
def test_torchrun_passes_on_every_node(launched_tests):
    assert [node.returncode for node in two_nodes("pytest", "-k", "good", "--ranks-backend=gloo")] == [0, 0]


@pytest.mark.periodic
def test_xdist_is_refused_under_torchrun(pytester, launched_tests):
    result = pytester.run(*torchrun(), "-m", "pytest", "-n", "2")
    result.stderr.fnmatch_lines(["*-n cannot be used under torchrun*"])
    assert result.ret != 0
