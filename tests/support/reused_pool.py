"""A pool that serves several commands, so that each does not wait for new parents to import torch."""

import os
from dataclasses import dataclass

from rankwise.ranks.host import this_startup
from rankwise.ranks.pool import Pool
from rankwise.ranks.protocol import ImportState
from rankwise.ranks.variables import changes_between


@dataclass(frozen=True)
class InFolder:
    folder: str
    task: object

    def __call__(self, context):
        os.chdir(self.folder)
        self.task(context)


class ReusedPool(Pool):
    """Its ranks are still fresh for every job. They get this process's current folder and environment."""

    def __init__(self, policy):
        super().__init__(policy, this_startup())

    def job(self, task, *arguments, **options):
        imports = ImportState(changes_between(self._startup.environment, dict(os.environ)))
        return super().job(InFolder(os.getcwd(), task), *arguments, imports=imports, **options)
