"""Open-loop traffic for `bench`, `simulate` and `study`: its schedule, record and report."""
