"""Variant scores: their formulas, their genes, their independent check, and their files."""
