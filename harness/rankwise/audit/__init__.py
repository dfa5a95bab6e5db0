"""Check a training script as it is: run it a few steps at a time, record every rank, and compare the runs."""
