"""What runs in child processes. Only these modules import torch and vLLM."""
