"""Pretend CUDA devices for a CPU build of torch. They compute real numbers, and refuse much of what a GPU would."""

import importlib.util
import sys

# The path of the compiled `device.cpp`.
LIBRARY_VARIABLE = "PRETEND_CUDA_LIBRARY"


class _TorchFinder:
    """Wraps the import of torch: the library must be loaded before it, and `torch.cuda` can only be changed after."""

    is_searching = False

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec:
            spec.loader.exec_module = _with_devices(spec.loader.exec_module)
        return spec


def _with_devices(execute):
    def execute_with_devices(module):
        importlib.import_module("pretend_cuda.native")
        execute(module)
        importlib.import_module("pretend_cuda.runtime").install()
        importlib.import_module("pretend_cuda.collectives").install()

    return execute_with_devices


def install():
    sys.meta_path.insert(0, _TorchFinder())
