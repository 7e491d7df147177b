"""Images and other media, and prompts that are given as embeddings."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_cairn import StartupError, hookimpl

if TYPE_CHECKING:
    from vllm_cairn.loading import ModelEdit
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
    from vllm_cairn_multimodal._axes import spell_out_axes
    from vllm_cairn_multimodal._deep_stack import short_first_stage
    from vllm_cairn_multimodal._salts import salt_renderers

    salt_renderers()
    spell_out_axes(config.model_config)
    lacking = {
        "--mm-encoder-only": media.mm_encoder_only,
        "--video-pruning-rate": media.is_multimodal_pruning_enabled(),
        "cudagraph_mm_encoder": config.compilation_config.cudagraph_mm_encoder,
    }
    faults = [
        StartupError(f"vllm-cairn-multimodal does not implement {flag}.", "Start without it.")
        for flag in filter(lacking.get, lacking)
    ]
    if config.model_config.is_mm_prefix_lm and config.model_config.use_mla:
        cause = "The model lets an image's tokens see each other, and latent attention is causal."
        faults.append(StartupError(cause, "Start with --language-model-only."))
    StartupError.raise_all([*faults, *short_first_stage(config)])


@hookimpl
def cairn_scheduler_mixins(settings: Settings) -> list[str]:
    has_media = settings.vllm_config.model_config.multimodal_config is not None
    return ["vllm_cairn_multimodal._scheduler:SaltingMedia"] if has_media else []


@hookimpl
def cairn_layers(settings: Settings) -> dict[str, type]:
    if settings.vllm_config.model_config.multimodal_config is None:
        return {}
    from vllm_cairn_multimodal._attention import replacements

    return replacements(settings.vllm_config.model_config)


@hookimpl
def cairn_model_edits(settings: Settings) -> list[ModelEdit]:
    if (media := settings.vllm_config.model_config.multimodal_config) is None:
        return []
    from vllm_cairn_multimodal._activations import OfferActivations
    from vllm_cairn_multimodal._gemma4 import RequireMemoryInfo

    return [OfferActivations(), RequireMemoryInfo(media)]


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
