"""`rankwise ops --programs`: short random DTensor programs, compiled once and called several times."""
