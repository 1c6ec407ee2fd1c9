"""Which stretches of the genome become records, in which split and order."""
