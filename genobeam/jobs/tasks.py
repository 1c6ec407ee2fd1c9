"""TRANSITION: see stages."""
