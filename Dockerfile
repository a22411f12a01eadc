# Untried: this image has never been built. See docs/containers.md.
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}

RUN --mount=type=bind,target=/source,rw python3 -m pip install --no-cache-dir /source

# Snapshots, compiled graphs, Triton's kernels and downloads, all in one volume.
ENV VLLM_CACHE_ROOT=/cache/vllm TRITON_CACHE_DIR=/cache/triton HF_HOME=/cache/huggingface
