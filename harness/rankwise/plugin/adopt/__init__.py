"""`--ranks-adopt`: torch's own multi-process test classes, as they are, on ranks from the warm parent.

torch's code still runs on both sides, and decides skips and expected failures. Only its processes are replaced.
"""
