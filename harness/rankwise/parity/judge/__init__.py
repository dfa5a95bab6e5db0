"""Tell a fault from rounding. It is pure: it knows no model and no process group."""
