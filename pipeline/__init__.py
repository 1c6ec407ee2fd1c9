"""Options, planning, the Beam graph, runners and the command line."""
