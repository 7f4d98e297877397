"""Running a schedule: each step is bound to a small function once, and a call is one loop over those."""
