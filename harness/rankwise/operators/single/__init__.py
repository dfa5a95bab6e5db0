"""Single operators on DTensors, under many placements."""
