"""The judge tells a fault from rounding. It knows no model and no process group, and words nothing.

    stats = [yardstick.all_stats(shards, FULL) for shards in shards_by_rank]   # on each rank, or all in one process
    comparison = compare(stats, FULL, expected_keys=yardstick.working)
    comparison = confirm(comparison, run_again_on_nudged_numbers)
    findings = findings_in(comparison)

docs/parity.md explains the rule.
"""
