"""What all trials share: long-lived ranks in lockstep, the comparison, reduction, and the frame of a script."""
