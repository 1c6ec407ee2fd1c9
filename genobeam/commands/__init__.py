"""The commands that write a dataset. Each has its options, its planner and its source."""
