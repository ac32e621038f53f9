"""Putting a policy on a model and taking it off."""
