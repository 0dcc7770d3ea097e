# vLLM's own image, with the plugin. Build it from the repository's root.
FROM vllm/vllm-openai:v0.36.0
RUN --mount=type=bind,target=/source uv pip install --system --no-cache /source/integrations/vllm
