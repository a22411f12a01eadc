"""Everything that touches vLLM, torch or the kernels."""
