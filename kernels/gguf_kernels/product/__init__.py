"""The fused matmul: one kernel, its inner loops, and how it is launched."""
