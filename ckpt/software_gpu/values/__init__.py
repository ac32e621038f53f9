"""Values for the software GPU's tensors: after each kernel's launch, the CPU computes its result on the same memory."""
