"""Putting a policy on a model and taking it off."""

from ckpt.attach import old_pickles, pickles  # noqa: F401  they must be in force before any model is saved or loaded
