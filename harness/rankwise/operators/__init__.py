"""`rankwise ops`: operators on DTensors under many placements, held against the plain operator."""
