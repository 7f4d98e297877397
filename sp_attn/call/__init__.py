"""From a call's arguments to its program: validate, agree with the other ranks, look up the schedule, explain."""
