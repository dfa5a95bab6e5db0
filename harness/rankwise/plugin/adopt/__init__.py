"""`--ranks-adopt`: torch's own multi-process test classes, as they are, on ranks from warm parents.

torch's code still runs on both sides, and decides skips and expected failures. Only its processes are replaced.
"""
