"""A config.json for each checkpoint that a launch command names, and for its draft."""

import json
import re
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models


@dataclass(frozen=True)
class Model:
    folder: Path
    is_published: bool


class Families:
    """`published` has a folder for each published configuration. New ones go into `scratch`."""

    def __init__(self, published: Path, scratch: Path) -> None:
        self._published, self._scratch = published, scratch
        self._families = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())["family"]

    def model(self, checkpoint: str) -> Model | None:
        """A published folder of that very name goes before any family."""
        if (self._published / checkpoint / "config.json").is_file():
            return Model(self._published / checkpoint, True)
        matches = (f for f in self._families if re.search(f["pattern"], checkpoint, re.IGNORECASE))
        if (family := next(matches, None)) is None:
            return None
        base = self._published / family.get("published", "") / "config.json"
        if "published" in family and not base.is_file():
            sizes = family.get("otherwise")
            return Model(self.save({"dtype": "bfloat16"} | sizes), False) if sizes else None
        if "config" not in family:
            return Model(base.parent, True)
        config = json.loads(base.read_bytes()) if "published" in family else {"dtype": "bfloat16"}
        folder = self.save(config | family["config"])
        if tokens := family.get("tokens"):
            tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
            tokenizer.add_special_tokens(list(tokens.values()))
            tokenizer.save(str(folder / "tokenizer.json"))
            (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
        return Model(folder, False)

    def draft(self, method: str, target: Path) -> Path:
        """One of the usual depth for its method, with the target's width and vocabulary."""
        outer = json.loads((target / "config.json").read_bytes())
        text = outer.get("thinker_config", outer).get("text_config", outer)
        width, depth = text.get("hidden_size", 4096), text.get("num_hidden_layers", 32)
        config: dict[str, Any] = {
            **{"hidden_size": width, "intermediate_size": 3 * width, "dtype": "bfloat16"},
            **{"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
            **{"vocab_size": text.get("vocab_size", 151936), "max_position_embeddings": 1 << 20},
        }
        if method.startswith("eagle"):
            name = "LlamaForCausalLMEagle3" if method == "eagle3" else "LlamaForCausalLM"
            config |= {"architectures": [name], "model_type": "llama", "num_hidden_layers": 1}
            return self.save(config | ({"draft_vocab_size": 32000} if method == "eagle3" else {}))
        taps = {"mask_token_id": 3, "target_layer_ids": [depth * n // 6 for n in range(1, 6)]}
        config |= {"model_type": "qwen3", "num_hidden_layers": 5, "block_size": 16}
        if method == "dflash":
            return self.save(
                config | {"architectures": ["DFlashDraftModel"], "dflash_config": taps}
            )
        return self.save(
            config | taps | {"architectures": ["Qwen3DSparkModel"], "markov_rank": 256}
        )

    def save(self, config: dict[str, Any]) -> Path:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        (folder / "config.json").write_text(json.dumps(config).replace('"null"', "null"))
        return folder
