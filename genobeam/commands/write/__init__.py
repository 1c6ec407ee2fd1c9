"""`WriteDataset`: a dataset made of the records that a pipeline of the user's own gives."""
