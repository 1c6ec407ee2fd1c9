"""From options and inputs to a plan, for each command that writes a dataset."""
