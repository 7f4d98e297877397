"""Running a plan: head exchange (`ulysses`) around K/V stages (`ring`)."""
