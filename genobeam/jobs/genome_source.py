"""TRANSITION: see source."""
