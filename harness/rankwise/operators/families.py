"""The two families of random programs."""

from rankwise.operators.dtensor_programs import generate as dtensor
from rankwise.operators.options import OpsOptions
from rankwise.operators.programs import AnyProgram, Programs
from rankwise.operators.training_programs import generate as training


def program_of(options: OpsOptions, number: int) -> AnyProgram:
    generate = training.generate if options.family == "training" else dtensor.generate
    return generate(options.seed, number, tuple(size for _, size in options.mesh.axes))


def drawn_programs(options: OpsOptions) -> Programs:
    """The programs that the options ask for."""
    return Programs([program_of(options, number) for number in range(options.programs)], options)
