"""Show the ranks' output as it comes, each line under its rank's name."""

import codecs
import re
import sys
from collections import defaultdict

# A progress bar ends its lines with a carriage return alone.
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)")
_LONGEST_LINE = 1 << 16


class LinePrefixer:
    """A callback for the ranks' output, which prints each line after `[rank N]`."""

    def __init__(self) -> None:
        self._partial: dict[tuple[int, str], str] = {}
        decoder = codecs.getincrementaldecoder("utf-8")
        self._decoders: dict[tuple[int, str], codecs.IncrementalDecoder] = defaultdict(lambda: decoder("replace"))

    def __call__(self, rank: int, stream: str, data: bytes) -> None:
        text = self._partial.pop((rank, stream), "") + self._decoders[rank, stream].decode(data)
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if len(text) - end > _LONGEST_LINE:
            text += "\n"
            end = len(text)
        self._partial[rank, stream] = text[end:]
        target = sys.stdout if stream == "stdout" else sys.stderr
        target.write("".join(f"[rank {rank}] {line}" for line in _LINE.findall(text, 0, end)))
        target.flush()

    def flush(self) -> None:
        """Print the lines that have no end yet."""
        for (rank, stream), rest in list(self._partial.items()):
            if rest:
                self(rank, stream, b"\n")
