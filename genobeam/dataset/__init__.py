"""A dataset on disk: its files, and how it is safely created and replaced."""
