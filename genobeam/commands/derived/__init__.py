"""What `convert` and `predict` share: each of their records comes from another dataset."""
