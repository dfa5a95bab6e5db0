"""How large a model is."""

from dataclasses import astuple, dataclass


@dataclass(frozen=True)
class ModelSize:
    """The number of parameters and of blocks."""

    parameters: int
    blocks: int
    # The parameters in the largest block, and in no block.
    largest_block: int
    outside_blocks: int

    def with_blocks(self, count: int) -> "ModelSize":
        """The size if the model had so many blocks."""
        return ModelSize(
            self.outside_blocks + count * self.largest_block, count, self.largest_block, self.outside_blocks
        )

    def as_text(self) -> str:
        return " ".join(map(str, astuple(self)))

    @classmethod
    def parse(cls, text: str) -> "ModelSize | None":
        words = text.split()
        return cls(*map(int, words)) if len(words) == 4 and all(map(str.isdecimal, words)) else None
