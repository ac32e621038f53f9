"""What lives from the forward to the backward, and the executor that recomputes."""
