"""What a call sends and holds, and what counts as an excess. All figures are counts, and none is a time."""
