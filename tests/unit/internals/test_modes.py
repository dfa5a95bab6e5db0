import torch

from rankwise.internals import modes


def test_randomness_is_switched_off_inside_dtensors_higher_order_operator():
    from torch._prims import rng_prims

    if hasattr(rng_prims, "run_dtensor_rng_op"):
        draw = rng_prims.run_dtensor_rng_op
    else:  # Before torch 2.12, DTensor calls the operator itself.
        draw = lambda start, end, operator, *args: operator(*args)  # noqa: E731
    with modes.NoRandomness():
        kept, mask = draw(0, 4, torch.ops.aten.native_dropout.default, torch.ones(64), 0.5, True)
    assert mask.all()
    assert kept.eq(2).all()


def test_the_probe_reads_the_tuple_of_cudnns_rnn(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    rnn = torch.ops.aten._cudnn_rnn.default
    result = (torch.ones(1).as_subclass(OnGpu), torch.ones(1, dtype=torch.uint8))
    for precision in ("tf32", "ieee"):
        monkeypatch.setattr(torch.backends.cudnn.rnn, "fp32_precision", precision)
        assert modes._is_low_precision(rnn, result) == (precision == "tf32")
    assert modes._is_low_precision(rnn, (torch.ones(1).half(),))
    assert [modes.draws(rnn, [dropout] * 16, {}) for dropout in (0.0, 0.1)] == [False, True]
