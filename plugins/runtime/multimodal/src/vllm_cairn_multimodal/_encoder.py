"""Running the model's towers, and keeping their outputs as long as the scheduler says."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget
from vllm.multimodal.inputs import MultiModalFeatureSpec
from vllm.multimodal.utils import group_and_batch_mm_kwargs

from vllm_cairn.collectives import from_every_rank
from vllm_cairn.ledger import Schedule
from vllm_cairn.model import Model
from vllm_cairn.services import Service, Worker
from vllm_cairn_multimodal._deep_stack import features_per_token

_log = logging.getLogger("vllm.cairn.multimodal")


class Encoder(Service):
    """Only a pipeline's first stage has the towers, but every rank knows which items failed."""

    def __init__(self, worker: Worker) -> None:
        self._ledger, self._device = worker.ledger, worker.device
        self._config = worker.device.settings.vllm_config
        self.outputs: dict[str, Tensor] = {}
        self._faults: dict[str, str] = {}
        self._encoded = 0

    def calls(self) -> dict[str, Callable[..., Any]]:
        return {"reset_encoder_cache": self._forget_all}

    def attach(self, model: Model) -> None:
        self._module: Any = model.module

    def begin(self, schedule: Schedule) -> None:
        orders, ledger = schedule.media, self._ledger
        for identifier in orders.forget:
            self.outputs.pop(identifier, None)
            self._faults.pop(identifier, None)
        for name, payloads in orders.payloads.items():
            media = request.attached.media if (request := ledger.get(name)) else []
            for number in payloads if media else ():
                media[number] = dataclasses.replace(media[number], data=payloads[number])
        if items := [ledger[r].attached.media[n] for r, ns in orders.encode.items() for n in ns]:
            faults = self._encode_each(items) if get_pp_group().is_first_rank else {}
            for each in from_every_rank(faults):
                self._faults |= each
        for running in (ledger[name] for name in schedule.counts) if self._faults else ():
            for item in running.attached.media:
                is_needed = running.computed < item.mm_position.offset + item.mm_position.length
                if is_needed and (fault := self._faults.get(item.identifier)):
                    ledger.fail(running, fault)

    def has_failed(self, item: MultiModalFeatureSpec) -> bool:
        return item.identifier in self._faults

    def rehearse_largest(self) -> object:
        if not (
            get_pp_group().is_first_rank and self._config.model_config.supports_multimodal_inputs
        ):
            return None
        budget = MultiModalBudget(self._config, MULTIMODAL_REGISTRY, enable_cache=False)
        if not (largest := budget.get_dummy_encoder_profile_inputs()):
            return None
        output = self._run_tower(*largest[0])
        full_cache = output.new_empty(budget.encoder_cache_size, *output.shape[1:])
        self._run_tower(*largest[0])
        return full_cache

    def statistics(self) -> dict[str, int]:
        return {"media_encoded": self._encoded, "media_cached": len(self.outputs)}

    def _encode_each(self, items: list[MultiModalFeatureSpec]) -> dict[str, str]:
        """One by one, so that an item that the model cannot take harms no other."""
        faults = {}
        for item in items:
            # The scheduler may evict an identifier and give it to another item in one step.
            known = self.outputs.get(item.identifier)
            if known is not None and len(known) == item.mm_position.get_num_embeds():
                continue
            try:
                self.outputs[item.identifier] = self._encode(item)
                self._encoded += 1
            except Exception as error:
                _log.debug("Encoding failed.", exc_info=True)
                faults[item.identifier] = (
                    f"The model cannot take the {item.modality} at token "
                    f"{item.mm_position.offset}: {str(error).rstrip('.')}. Send another."
                )
        return faults

    def _encode(self, item: MultiModalFeatureSpec) -> Tensor:
        payload: Any = item.data
        if item.modality == "prompt_embeds":
            output: Tensor = payload["embedding"].data.to(self._device.torch_device)
        else:
            output = self._run_tower(item.modality, payload)
        places = item.mm_position.get_num_embeds()
        width = self._config.model_config.get_inputs_embeds_size()
        width *= features_per_token(self._module, item.modality)
        if self._config.model_config.is_encoder_decoder:  # Its decoder projects any width.
            width = output.shape[-1]
        if output.shape != (places, width):
            raise ValueError(f"it gives {list(output.shape)} for {places} tokens of width {width}")
        return output

    def _run_tower(self, modality: str, payload: Any) -> Tensor:
        where = self._device.torch_device
        ((_, _, arguments),) = group_and_batch_mm_kwargs([(modality, payload)], device=where)
        with (
            set_current_vllm_config(self._config),
            torch.compiler.set_stance("force_eager"),
            self._device.reusing_memory(),
        ):
            output: Tensor = self._module.embed_multimodal(**arguments)[0]
        return output

    def _forget_all(self) -> None:
        self.outputs.clear()
        self._faults.clear()
