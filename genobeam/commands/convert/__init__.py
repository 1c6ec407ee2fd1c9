"""`convert`: a new dataset from an existing one."""
