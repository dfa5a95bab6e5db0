"""A job's seed: one number that gives its ranks' hash seeds and their random states.

A hash seed is fixed when a parent starts, so the jobs of one run share the last digits, which give the hash seeds.
The very last is the number of parents, so that a seed means the same on a machine with more cores.
"""

import hashlib
import secrets
from collections.abc import Mapping

# Of a command's jobs, so that a command gives the same answer each time.
DEFAULT_SEED = 0
_RUN_DIGITS = 10**5
_MIN_PARENTS = 2
_MAX_PARENTS = 8


def new_run_seed(cores: int) -> int:
    """A random seed for one run, whose last digit is the number of parents."""
    return secrets.randbelow(_RUN_DIGITS // 10) * 10 + min(max(cores, _MIN_PARENTS), _MAX_PARENTS)


def new_job_seed(run_seed: int) -> int:
    """A random seed for one job, which ends in the digits of its run's seed."""
    return secrets.randbelow(10**7) * _RUN_DIGITS + run_seed


def fixed_hash_seed(environment: Mapping[str, str]) -> int | None:
    """The user's PYTHONHASHSEED, which every process of a real launch would have too."""
    value = environment.get("PYTHONHASHSEED", "")
    return int(value) if value.isdecimal() else None


def hash_seed(seed: int, rank: int, environment: Mapping[str, str]) -> int:
    """A rank's hash seed. Ranks with the same one share a parent.

    With fewer parents than ranks, neighbours along any axis of a mesh of powers of two still get different ones.
    """
    fixed = fixed_hash_seed(environment)
    if fixed is not None:
        return fixed
    parents = max(seed % 10, _MIN_PARENTS)
    digit_sum = 0
    while rank:
        rank, digit = divmod(rank, parents)
        digit_sum += digit
    digest = hashlib.sha256(f"{seed % _RUN_DIGITS} {digit_sum % parents}".encode()).digest()
    return int.from_bytes(digest[:4])
