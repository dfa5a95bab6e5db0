"""Run a case on fresh ranks and return its verdict, even if they crash or hang; and run many cases as a sweep."""
