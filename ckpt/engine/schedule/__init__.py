"""What to keep and what to run again, worked out once for each structure of a tape. It sees numbers, and no tensors."""
