"""The tf.data stage, and the plain second route that it compares records with."""
