"""Run real code as one rank of a large job: on a fake process group, with kernels that only allocate."""
