"""Models whose classes in vLLM need a GPU, or are wrong."""

from vllm_cairn import hookimpl


@hookimpl
def cairn_models() -> dict[str, str]:
    return {
        "BeamForCausalLM": f"{__name__}._beam:TransformersMoEForCausalLM",
        "ErgoForCausalLM": f"{__name__}._ergo:Ergo",
        "FlintForCausalLM": "vllm.model_executor.models.transformers:TransformersMoEForCausalLM",
        "Gemma3nForCausalLM": f"{__name__}._gemma3n:Gemma3n",
        "ZayaForCausalLM": f"{__name__}._zaya:Zaya",
    }
