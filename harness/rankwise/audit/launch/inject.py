"""Get the agent into every Python process of a command, and find one that has escaped it."""

import contextlib
import os
import shlex
from pathlib import Path

import psutil

import rankwise
from rankwise.audit.runs import VARIABLE, Run

# The package's .pth file reads this, so a Python that has rankwise installed finds the folder without PYTHONPATH.
_SITE_VARIABLE = "RANKWISE_AUDIT_SITE"
# The script's Python need not have rankwise installed. The user's own sitecustomize is further along the path.
_SITECUSTOMIZE = """\
import ctypes, importlib, importlib.util, mmap, os, sys

with open(__file__, "rb") as file:
    mark = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(mark))  # Never freed: torch stays mapped after Python has shut down.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
own = sys.modules.pop("sitecustomize")
spec = importlib.util.spec_from_file_location("rankwise", {package!r})
spec.loader.exec_module(sys.modules.setdefault("rankwise", importlib.util.module_from_spec(spec)))
importlib.import_module("rankwise.audit.agent.startup").start()
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
else:
    sys.modules["sitecustomize"] = own
sys.path.insert(0, os.path.dirname(__file__))  # Inductor's helpers get sys.path as their PYTHONPATH.
"""


def environment_with_agent(run: Run) -> dict[str, str]:
    site = run.folder / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(_SITECUSTOMIZE.format(package=rankwise.__file__))
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    own = {VARIABLE: str(run.folder), _SITE_VARIABLE: str(site), "PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    if run.spec.as_reference and run.spec.as_reference.one_gpu:
        own["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    return {"TORCH_FR_BUFFER_SIZE": "2000", **os.environ, **own}


def unrecorded_torch(run: Run) -> str | None:
    """Why a process of the run has torch and no agent, if one has. One with an agent maps the sitecustomize."""
    site = str(run.folder / "site")
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_bytes()
            if b"libtorch_python" not in maps or os.fsencode(site) in maps:
                continue
            command, environment = process.cmdline(), process.environ()
            if not command or os.fsencode(site) in Path(f"/proc/{process.pid}/maps").read_bytes():
                continue  # It was in the middle of an exec or an exit.
            if VARIABLE not in environment:
                cause = "the command clears the environment; let it keep PYTHONPATH and the RANKWISE_ variables"
            elif site not in environment.get("PYTHONPATH", ""):
                cause = "the command replaces PYTHONPATH; add to it, as in PYTHONPATH=.:$PYTHONPATH"
            else:
                cause = "it was started with -I, -E or -S, and so does not read PYTHONPATH; leave that out"
            return f"the agent cannot get into `{shlex.join(command)[:200]}`: {cause}"
    return None
