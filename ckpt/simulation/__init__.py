"""Running a program on tensors that have no memory, as a chosen device would run it."""
