"""The planner: layouts, a mask and head counts in; one rank's exchanges and blocks out. No tensors."""
