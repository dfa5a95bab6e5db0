"""What the launcher tells the recorders of one run, and where they leave their files. It imports no torch."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

VARIABLE = "RANKWISE_AUDIT"
# No such file can exist, so opening it for writing succeeds only where the keeper answers.
KEEPER_PROBE = "/dev/null/rankwise-keeper"


@dataclass(frozen=True)
class Settings:
    # Each process that imports torch gets a folder in here, named by its id.
    folder: str
    steps: int
    launcher: int
    # The first run's folder, in every other run. Each step starts from its weights, and takes its gradients.
    follows: str | None = None
    # Whether that was the same command, so that each rank follows itself and not the whole tensors.
    same_ranks: bool = True
    compiles: bool = True
    checkpoints: bool = True
    draws: bool = True
    # Move the weights by one rounding error, or as a round of confirmation does. `low_precision` is for half precision.
    nudged: bool = False
    round: int = 0
    low_precision: bool = False

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of_this_process(cls) -> "Settings":
        return cls(**json.loads(os.environ[VARIABLE]))

    def own_folder(self) -> Path:
        folder = Path(self.folder, str(os.getpid()))
        folder.mkdir(exist_ok=True)
        return folder

    def tell(self, what: str, **facts: Any) -> None:
        """Leave a message for the launcher: `process`, `training`, `done`, `error`, `refusal` or `internal`."""
        draft = self.own_folder() / "draft"
        draft.write_text(json.dumps(facts))
        draft.replace(draft.with_name(f"{what}.json"))


def messages(folder: Path, what: str) -> dict[int, dict[str, Any]]:
    """By process id."""
    return {int(file.parent.name): json.loads(file.read_text()) for file in sorted(folder.glob(f"*/{what}.json"))}
