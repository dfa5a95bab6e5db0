"""The compiled `device.cpp`. Importing this loads it."""

import ctypes
import os

from pretend_cuda import LIBRARY_VARIABLE

DEVICES, CAPACITY = 2, 16 << 30


class State(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("device_count", "capacity", "allocated", "peak")),
        *((name, ctypes.c_uint64) for name in ("seed", "offset")),
        ("is_lost", ctypes.c_bool),
    )


def visible_devices():
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return DEVICES if visible is None else sum(str(index) in visible.split(",") for index in range(DEVICES))


library = ctypes.PyDLL(os.environ[LIBRARY_VARIABLE])
library.resize_storage.argtypes = ctypes.c_void_p, ctypes.c_size_t
library.resize_storage.restype = ctypes.c_bool
state = State.in_dll(library, "state")
state.device_count, state.capacity = visible_devices(), CAPACITY
