"""Images and other media, and prompts that are given as embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.services import Service, Worker
    from vllm_cairn.settings import Settings


@hookimpl
def cairn_features() -> list[str]:
    return ["multimodal", "prompt_embeds"]


@hookimpl
def cairn_configure(settings: Settings) -> None:
    config = settings.vllm_config
    media = config.model_config.multimodal_config
    if media is None or media.language_model_only:
        return
    from vllm_cairn_multimodal._salts import salt_renderers

    salt_renderers()
    tower = getattr(config.model_config.hf_config, "vision_config", None)
    deep_stack = getattr(tower, "deepstack_visual_indexes", None)
    obstacles = {
        "lets an image's tokens see each other, and Cairn's attention is causal": (
            config.model_config.is_mm_prefix_lm
        ),
        "adds image features to several layers (DeepStack), through a buffer that graphs and "
        "shards would leave stale": deep_stack,
    }
    lacking = {
        "--mm-encoder-only": media.mm_encoder_only,
        "--video-pruning-rate": media.is_multimodal_pruning_enabled(),
        "cudagraph_mm_encoder": config.compilation_config.cudagraph_mm_encoder,
    }
    faults = [
        StartupError(f"The model {obstacle}.", "Start with --language-model-only.")
        for obstacle in filter(obstacles.get, obstacles)
    ]
    faults += [
        StartupError(f"vllm-cairn-multimodal does not implement {flag}.", "Start without it.")
        for flag in filter(lacking.get, lacking)
    ]
    StartupError.raise_all(faults)


@hookimpl
def cairn_layers(settings: Settings) -> dict[str, type]:
    if settings.vllm_config.model_config.multimodal_config is None:
        return {}
    from vllm_cairn_multimodal._attention import replacements

    return replacements(settings.vllm_config.model_config)


@hookimpl
def cairn_services(settings: Settings, worker: Worker) -> list[Service]:
    model = settings.vllm_config.model_config
    if not (model.supports_multimodal_inputs or model.enable_prompt_embeds):
        return []
    from vllm_cairn_multimodal._embeddings import Embeddings
    from vllm_cairn_multimodal._encoder import Encoder
    from vllm_cairn_multimodal._positions import Positions

    encoder = Encoder(worker)
    if model.is_encoder_decoder:  # Its media take no places among the tokens.
        return [encoder]
    services = [encoder, Embeddings(worker, encoder)]
    return [*services, Positions(worker)] if model.uses_mrope else services
