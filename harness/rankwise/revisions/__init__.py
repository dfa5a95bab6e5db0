"""Run a command against another torch: patch overlays, releases, commits."""
