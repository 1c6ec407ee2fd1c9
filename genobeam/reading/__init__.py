"""Feeds a dataset to a model."""
