"""Name the GPU that the tests will run on. Without one, fail: the tests would be skipped, and seem to pass."""

import sys

import torch
import vllm
from vllm.platforms import current_platform

if __name__ == "__main__":
    builds = f"torch {torch.__version__} and vLLM {vllm.__version__}"
    if not (torch.cuda.is_available() and current_platform.is_cuda_alike()):
        remedy = "Check that both are built for your card, and that the driver sees it"
        sys.exit(f"No GPU was found by {builds} in {sys.prefix}, so nothing was tested. {remedy}.")
    print(f"Testing on {torch.cuda.get_device_name()}, with {builds}")
