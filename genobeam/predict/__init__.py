"""`predict`: a model's outputs for each record of a dataset, and the scores of variants."""
