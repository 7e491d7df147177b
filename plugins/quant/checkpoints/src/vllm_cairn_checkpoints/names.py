"""The values of `--quantization` that this package can read. It imports neither torch nor vLLM."""

__all__ = ["registered"]

# The class for each, and vLLM's other names for it, which mostly choose among GPU kernels.
_METHODS = {
    "ascend": ("ModelSlim",),
    "compressed-tensors": ("CompressedTensors",),
    "awq": ("Awq", "auto_awq", "awq_marlin"),
    "gptq": ("Gptq", "auto_gptq", "gptq_marlin"),
    "auto-round": ("AutoRound", "inc"),
    "fp8": ("Fp8", "deepseek_v4_fp8", "fbgemm_fp8", "mxfp8"),
    "mxfp4": ("Mxfp4", "gpt_oss_mxfp4"),
}


def registered(*names: str) -> dict[str, str]:
    """An answer to `cairn_quantizations`, for those methods under all their names."""
    return {
        alias: f"{__package__}.methods:{_METHODS[name][0]}"
        for name in names
        for alias in (name, *_METHODS[name][1:])
    }


def are_one(first: str | None, second: str | None) -> bool:
    """Whether both name the same method."""
    return any({first, second} <= registered(name).keys() for name in _METHODS)
