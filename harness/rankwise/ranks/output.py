"""Show the ranks' output as it comes, each line under its rank's name."""

import sys


class LinePrefixer:
    def __init__(self) -> None:
        self._partial: dict[tuple[int, str], bytes] = {}

    def __call__(self, rank: int, stream: str, data: bytes) -> None:
        *lines, self._partial[rank, stream] = (self._partial.get((rank, stream), b"") + data).split(b"\n")
        target = sys.stdout if stream == "stdout" else sys.stderr
        target.write("".join(f"[rank {rank}] {line.decode(errors='replace')}\n" for line in lines))
        target.flush()

    def flush(self) -> None:
        for (rank, stream), rest in list(self._partial.items()):
            if rest:
                self(rank, stream, b"\n")
