"""What the rules for shrinking cannot know of an architecture. quirks.toml has it."""

import tomllib
from pathlib import Path
from typing import Any

import attrs


@attrs.frozen
class Quirk:
    config: dict[str, Any] = attrs.Factory(dict)
    """Values of its config.json, in place of the shrunk defaults."""

    reference: dict[str, Any] = attrs.Factory(dict)
    """Values that only transformers gets, so that it computes what vLLM means to."""

    note: str = ""
    """For the page: why vLLM differs, or what is left out."""

    engine: dict[str, Any] = attrs.Factory(dict)
    processor: dict[str, Any] = attrs.Factory(dict)
    image_processor: dict[str, Any] = attrs.Factory(dict)
    tokens: dict[str, str] = attrs.Factory(dict)
    """The tokenizer's named tokens."""

    prompt: str = ""
    """What stands for an image, if that is not vLLM's placeholder."""

    processor_of: str = ""
    """The model type whose processor it uses, if transformers lists none."""

    recipe: str = ""
    """The test kit's name for a model with images, which then stands for the whole."""

    renamed: dict[str, str] = attrs.Factory(dict)
    """Patterns in the names of the saved tensors, and what the published ones have there."""

    in_bfloat16: str = ""
    """The name of modules that vLLM keeps in bf16, whatever the dtype."""

    renames: bool = True
    """Whether transformers may give the tensors older names as it saves them."""

    sees_prompt: bool = False
    """Whether a prompt's tokens all see each other, which transformers must be told."""

    incomparable: bool = False
    """The note says why no tiny reference can be built."""


_QUIRKS = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))


def quirk_of(architecture: str) -> Quirk:
    return Quirk(**_QUIRKS.get(architecture, {}))
