"""Deciding which values of a graph to save and which to recompute."""
