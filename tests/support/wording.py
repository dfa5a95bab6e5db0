"""Ask a verdict for a note or a message by its code, whatever its wording."""

import re


def says(verdict, code):
    """Whether the verdict, or its JSON, has this member of `Note` or `Message`."""
    stored = verdict if isinstance(verdict, dict) else verdict.as_json()
    pattern = ".*".join(map(re.escape, re.split(r"\{\w+\}", code)))
    return any(re.search(pattern, text, re.DOTALL) for text in (stored["message"], *stored["notes"]))
