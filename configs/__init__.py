"""Presets and example jobs."""
