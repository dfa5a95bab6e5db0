"""Random functions of DTensors, which are compiled once and called at several sizes and placements."""
