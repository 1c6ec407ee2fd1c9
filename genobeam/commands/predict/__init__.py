"""`predict`: a model's outputs for each record of a dataset."""
