"""Failures that the sandbox or a full disk may have caused, and that so say nothing about the script."""

import os
import re

from rankwise.records.errors import UsageError
from rankwise.sandbox.protocol import Effects

_FULL_DISK = re.compile(r"No space left on device|Disk quota exceeded|database or disk is full")
# Hugging Face's libraries are offline in the sandbox, and then fail with no attempt to connect.
_HUB_IS_OFFLINE = re.compile(r"offline ?mode|outgoing traffic has been disabled|couldn't connect to 'http", re.I)
_FILE_ERROR = re.compile(r"\[Errno \d+\]|No such file or directory|File exists|Not a directory|Directory not empty")


def raise_if_excused(message: str, detail: str, activity: Effects, is_offline: bool) -> None:
    """`message` says how the script failed, and `detail` has its traceback and the end of its output."""
    if excuse := _excuse(f"{message}\n{detail}", message, activity, is_offline):
        raise UsageError(f"{detail}\n{message.strip()}\n{excuse}".strip()) from None


def _excuse(text: str, message: str, activity: Effects, is_offline: bool) -> str | None:
    if _FULL_DISK.search(text):
        return "a disk is full, which is no fault of the script; make room, or use a larger one"
    services = list(activity.refused)
    if is_offline and _HUB_IS_OFFLINE.search(text):
        services.append(os.environ.get("HF_ENDPOINT", "https://huggingface.co"))
    if services:
        return (
            f"the script failed after audit had kept it from {', '.join(services)}. Point its output at a local folder,"
            " or download what it needs beforehand. If neither will do, give --allow-network, with which its uploads"
            " and deletions are real"
        )
    words = set(re.findall(r"[^\s'\"/:]+", message)) if _FILE_ERROR.search(message) else set()
    if paths := sorted(path for path in activity.shadowed if os.path.basename(path) in words):
        return (
            f"the script failed on {paths[0]}, which it had changed in private, and that may be the cause;"
            " give it an empty output folder"
        )
    return None
