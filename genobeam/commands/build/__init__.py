"""`build`: windows of a genome, with their tracks."""
