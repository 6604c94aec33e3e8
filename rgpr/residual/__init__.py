"""The paper's RGPR. Eq. 8 is in `kernel_sum`, and `spaces` has what the kernel sees."""
