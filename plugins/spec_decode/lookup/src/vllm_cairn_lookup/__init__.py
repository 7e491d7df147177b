"""Drafts that are looked up in earlier text."""

from vllm_cairn import hookimpl


@hookimpl
def cairn_drafters() -> dict[str, str]:
    ngram = "vllm_cairn_lookup._drafters:NgramDrafter"
    return {
        "ngram": ngram,
        "ngram_gpu": ngram,
        "suffix": "vllm_cairn_lookup._drafters:SuffixDrafter",
    }
