"""From a plan to a schedule: the one place that says in which order transfers and kernels run."""
