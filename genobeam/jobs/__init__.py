"""The one mechanism behind build, convert and predict: plan, write, validate, commit."""
