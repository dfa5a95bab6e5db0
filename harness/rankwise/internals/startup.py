"""What a parent may load before it forks, and what a rank must switch off after."""

import contextlib
import importlib
import importlib.util
import logging
import warnings
from datetime import timedelta

from rankwise.internals.caches import compile_on_one_thread
from rankwise.records.verdict import SIMULATED

# Inductor's search for the CPU's vector instructions. It starts a Python for each set, which can take half a minute.
CPU_KERNELS = "CPU kernels"
# What torch imports lazily during a first compile. Modules come and go between releases, and between the
# commits of one release, so each is looked up first.
_LAZY_MODULES = {
    "compile": """
        torch._dynamo torch.distributed.fsdp torch.distributed.tensor.parallel torch.distributed.tensor.experimental
        torch.distributed.algorithms._checkpoint.checkpoint_wrapper torch._functorch.aot_autograd
        torch._dynamo.backends.debugging torch._dynamo.backends.distributed torch._dynamo.repro.after_dynamo
        torch._dynamo.repro.after_aot torch._dynamo.dce_extra_outputs torch._inductor.compiler_bisector
        torch._inductor.sizevars torch._inductor.debug torch._inductor.scheduler torch._inductor.lowering
        torch._inductor.decomposition torch._inductor.fx_passes.dedupe_symint_uses torch.export._trace
        torch._functorch._aot_autograd.subclass_codegen torch._higher_order_ops.passes.inline_invoke_subgraph
        torch._subclasses.schema_check_mode torch.fx.experimental.validator sympy.tensor.tensor
        sympy.combinatorics.tensor_can multiprocessing.synchronize torch._export.passes._node_metadata_hook
        torch._inductor.pattern_matcher torch.profiler._cupti_monitor
    """,
    "dtensor": """
        torch.distributed.tensor._decompositions torch.distributed.tensor.debug torch._refs.linalg torch._decomp
        torch.fx.experimental.symbolic_shapes torch.distributed._local_tensor
    """,
    "inductor": """
        torch._inductor.compile_fx torch._inductor.graph torch._inductor.fx_passes.joint_graph
        torch._inductor.fx_passes.post_grad torch._inductor.fx_passes.fuse_attention torch._inductor.fx_passes.pad_mm
        torch._inductor.fx_passes.quantization torch._inductor.fx_passes.mkldnn_fusion torch._inductor.choices
        torch._inductor.codegen.cpp_wrapper_cpu_array_ref torch._inductor.codegen.cpp_wrapper_gpu
        torch._inductor.codegen.cuda_combined_scheduling torch._inductor.codegen.halide torch._inductor.codegen.mps
        torch._inductor.codegen.pallas torch._inductor.codegen.wrapper_fxir torch.utils.cpp_extension sympy.physics
    """,
}


def warm_up_torch() -> None:
    """Import torch, and set it up so that this process can still be forked."""
    import torch

    # With more threads, a forked process hangs if its parent ever ran a parallel operator.
    torch.set_num_threads(1)
    importlib.import_module("rankwise.internals.flight_recorder")


def warm_up(part: str) -> None:
    """Load one part of torch's compile stack, or import any module by its name.

    The parts are `compile`, `dtensor`, `inductor` and `CPU_KERNELS`. It compiles no graph, which would leave threads.
    """
    compile_on_one_thread()
    logging.getLogger("torch.utils.cpp_extension").addFilter(lambda record: "No CUDA runtime" not in str(record.msg))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if part == CPU_KERNELS:
            _probe_toolchain()
        elif part in _LAZY_MODULES:
            _warm_up_compile_stack(part)
        else:
            # The user's library. A rank imports it again, and there the error reaches the user with its traceback.
            with contextlib.suppress(Exception):
                importlib.import_module(part)


def _warm_up_compile_stack(part: str) -> None:
    for name in filter(_module_exists, _LAZY_MODULES[part].split()):
        importlib.import_module(name)
    if part == "compile":
        _fill_dynamo_tables()
    elif part == "inductor":
        _hash_torchs_source()


def _module_exists(name: str) -> bool:
    package = name.rpartition(".")[0]
    if package and not _module_exists(package):
        return False
    return importlib.util.find_spec(name) is not None


def _fill_dynamo_tables() -> None:
    import torch
    from torch._dynamo import trace_rules

    torch._dynamo.list_backends()
    trace_rules.get_tensor_method()


def _hash_torchs_source() -> None:
    from torch._inductor.codecache import torch_key

    torch_key()


def _probe_toolchain() -> None:
    from torch._inductor.cpu_vec_isa import pick_vec_isa
    from torch._inductor.exc import InvalidCxxCompiler

    with contextlib.suppress(InvalidCxxCompiler):  # Only a test that builds a kernel needs a compiler.
        pick_vec_isa()


def hide_structured_trace() -> None:
    """Take pytest's handlers off torch's TORCH_TRACE logger. With them, torch renders every graph for nobody."""
    logger = logging.root.manager.loggerDict.pop("torch.__trace", None)
    if isinstance(logger, logging.Logger):
        logger.handlers = [handler for handler in logger.handlers if "pytest" not in type(handler).__module__]


def set_group_timeout(timeout: timedelta) -> None:
    """Give every new group this timeout. Subgroups would get 10 minutes under NCCL, and 30 under Gloo."""
    from torch.distributed import distributed_c10d

    distributed_c10d._get_default_timeout = lambda backend: timeout


def abort_groups() -> None:
    """End NCCL's threads, which must go before CUDA does. Destroying the groups would wait for peers that have left."""
    from torch.distributed import distributed_c10d

    if distributed_c10d.is_initialized():
        distributed_c10d._abort_process_group()


def backend_of(config: str, device_type: str) -> str:
    """rankwise's name for what carries a device's tensors in a group such as `cpu:gloo,cuda:nccl`."""
    if config == "fake":
        return SIMULATED
    if device_type != "cuda":
        return "gloo"
    return "nccl" if "nccl" in config else "gloo-cuda"
