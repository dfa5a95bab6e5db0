"""The agent: the part of an audit that runs in the script's processes. It needs only torch.

`probes` read what the script does, and `overrides` change it as the run's spec asks. `patches` lists all that they
replace in torch and in Python.
"""
