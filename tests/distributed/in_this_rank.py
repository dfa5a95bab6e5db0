"""Run the trials of `rankwise ops` in a test's own ranks, where nothing is reduced."""

import warnings

import torch

from rankwise.operators.engine.runner import TrialRunner
from rankwise.plugin.marker import RANK_CONTEXT


def runner_of(request, options):
    warnings.simplefilter("ignore")
    torch._dynamo.reset()  # The plugin sees this name, and has the compiler imported before the ranks fork.
    runner = TrialRunner(request.config.stash[RANK_CONTEXT], options)
    runner.device = torch.device("cpu")  # The known bugs were recorded there.
    return runner


def completed(search, runner):
    try:
        run = next(search)
        while True:
            runner.enter("parallel")
            run = search.send(run(runner))
    except StopIteration as end:
        return end.value
