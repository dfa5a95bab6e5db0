"""Say what was put back."""

import os
import tempfile
from pathlib import Path

from rankwise.audit.launch.undo import Restored


def shown(path: str, working_folder: Path) -> str:
    name = os.path.relpath(path, working_folder) if Path(path).is_relative_to(working_folder) else path
    return os.fsencode(name).decode(errors="replace")


def changed_files(restored: Restored, working_folder: Path) -> set[str]:
    """Without the script's temporary files, and without a folder whose files are named."""
    temporary = {os.path.realpath(tempfile.gettempdir()), "/dev/shm"} - {str(working_folder)}
    hidden = tuple(f"{path}/" for path in restored.removed - restored.put_back if os.path.dirname(path) in temporary)
    paths = {path for path in restored.put_back | restored.removed if not f"{path}/".startswith(hidden)}
    displaced = tuple(f"{path}/" for path in restored.conflicts)
    paths = {path for path in paths if not f"{path}/".startswith(displaced)}
    folders = {os.path.dirname(path) for path in paths}
    return {shown(path, working_folder) for path in paths - folders}


def describe_conflicts(restored: Restored, working_folder: Path) -> list[str]:
    return [
        f"another program changed {shown(path, working_folder)} too, so it stays as it is"
        + (f"; the version from before is {shown(original, working_folder)}" if original else "")
        for path, original in sorted(restored.conflicts.items())
    ]
