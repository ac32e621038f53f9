"""Nodes that call Python again: a custom Function's forward, or a whole layer's."""
