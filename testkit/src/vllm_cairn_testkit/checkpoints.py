"""Tiny checkpoints with random weights."""

from pathlib import Path
from typing import Any

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast
from transformers.models.auto.auto_mappings import CONFIG_MAPPING_NAMES

from vllm_cairn.checks import random_model

__all__ = ["SIZES", "byte_tokenizer", "tiny_checkpoint"]

END_OF_TEXT = 256
VOCABULARY = 257

SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END_OF_TEXT,
}


def tiny_checkpoint(folder: Path, model_type: str, **config: Any) -> str:
    """Save a `random_model` of a transformers `model_type`, and return its path."""
    restore_config_class(model_type)
    random_model(model_type, **(SIZES | config)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def restore_config_class(model_type: str) -> None:
    """An engine leaves vLLM's choice of a configuration's class in AutoConfig."""
    own = getattr(transformers, CONFIG_MAPPING_NAMES.get(model_type, ""), None)
    if own and own.model_type == model_type:
        AutoConfig.register(model_type, own, exist_ok=True)


def byte_tokenizer(**options: Any) -> Any:
    """A token for each byte, and `END_OF_TEXT`."""
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>", **options)
