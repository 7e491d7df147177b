"""A model architecture. Cairn imports this module before torch, so it stays light."""

from vllm_cairn import hookimpl


@hookimpl
def cairn_models() -> dict[str, str]:
    from transformers import AutoConfig

    from ._config import Config

    # vLLM reads config.json through transformers, which does not know this model type.
    AutoConfig.register(Config.model_type, Config, exist_ok=True)
    return {"BasaltForCausalLM": f"{__name__}._model:CausalLM"}
