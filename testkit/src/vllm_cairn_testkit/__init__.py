"""Helpers for testing Cairn and its plugins."""

__all__: list[str] = []

PRIVATE_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
"""Keeps vLLM from reporting usage and from listening on other interfaces."""
