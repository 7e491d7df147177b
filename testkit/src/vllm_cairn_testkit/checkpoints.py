"""Tiny checkpoints with random weights."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

END_OF_TEXT = 256
VOCABULARY = 257

_SIZES = {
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
    """Save an fp32 model of a transformers `model_type`, and return its path.

    Its weights are far larger than a fresh model's, so that attention is sharp and a wrong cache
    entry changes the output.
    """
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(model_type, **(_SIZES | config)), dtype=torch.float32
    )
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for weight in model.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            if weight.dim() == 1:
                weight += 0.2 * noise
            else:
                weight.copy_(1.5 * noise / weight.shape[-1] ** 0.5)
    model.save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)
    return str(folder)


def _byte_tokenizer() -> Any:
    symbols = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|end|>")
