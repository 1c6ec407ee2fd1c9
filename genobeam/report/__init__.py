"""report.html: what a dataset holds, for people."""
