from rankwise.records.known_bugs import bug_of_program, known_bugs


def test_a_known_bug_may_spare_a_device():
    bug = known_bugs()["checkpointed-randomness"]
    settings = [("cpu", "float32"), ("cuda", "float32"), ("cuda", "bfloat16")]
    assert [bug.affects("2.13.0", *setting) for setting in settings] == [True, False, True]


def test_a_programs_bug_may_need_a_backend():
    signature = "error in the compiled stage: the ranks issue different collectives from tp with fewer rows than ranks"
    assert bug_of_program(signature, "", [], "inductor", "2.13.0").name == "empty-shard-moves-collective"
    assert bug_of_program(signature, "", [], "aot_eager", "2.13.0") is None


def test_an_exception_of_a_wrongly_reused_backward_is_known_by_its_circumstances():
    signature = "error in the compiled stage: RuntimeError: Expected size N at a.py:f, from tp with compiled autograd"
    bug = bug_of_program(f"{signature}, a change of placement", "", [], "aot_eager", "2.13.0")
    assert bug.name == "compiled-autograd-other-gradient"
    other = signature.replace("Expected size N", "any words")
    assert bug_of_program(f"{other}, a change of placement", "", [], "aot_eager", "2.13.0") is None
    assert bug_of_program(signature, "", [], "aot_eager", "2.13.0") is None


def test_shapes_that_clash_after_a_graph_break_are_a_stale_size_only_if_sizes_changed():
    signature = (
        "error in the compiled stage: TorchRuntimeError: RuntimeError when making fake tensor call at "
        "_refs/__init__.py:_broadcast_shapes, from add_, graph-break with uneven sizes"
    )
    assert bug_of_program(f"{signature}, a change of size", "", [], "aot_eager", "2.13.0").name == "stale-global-size"
    assert bug_of_program(signature, "", [], "aot_eager", "2.13.0") is None


def test_a_flatten_that_fails_in_eager_is_known_only_with_uneven_sizes():
    signature = (
        "error in the parallel stage: RuntimeError: shape '[N]' is invalid for input of size N at "
        "distributed/tensor/_dispatch.py:_dispatch_get_local_results_slow_path, from flatten with a Partial"
    )
    assert bug_of_program(f"{signature}, uneven sizes", "", [], "aot_eager", "2.13.0").name == "flatten-cut-twice"
    assert bug_of_program(signature, "", [], "aot_eager", "2.13.0") is None
