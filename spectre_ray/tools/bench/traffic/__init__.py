"""Open-loop traffic over a whole fleet: schedules, the record of a run, and its reports."""
