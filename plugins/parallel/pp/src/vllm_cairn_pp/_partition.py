"""Checking how the layers are cut into stages."""

import os

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings

_VARIABLE = "VLLM_PP_LAYER_PARTITION"


def refuse_bad_partition(settings: Settings) -> None:
    model = settings.vllm_config.model_config
    layers = model.get_total_num_hidden_layers()
    stages = settings.vllm_config.parallel_config.pipeline_parallel_size
    counts = [(layers + stage) // stages for stage in range(stages)]
    remedy = f"Unset {_VARIABLE}, or give one such as {','.join(map(str, counts))}."
    if (given := os.environ.get(_VARIABLE)) is not None:
        counts = [int(word) if word.strip().isdecimal() else -1 for word in given.split(",")]
    if len(counts) != stages or sum(counts) != layers or -1 in counts:
        raise StartupError(
            f"{_VARIABLE} is '{given}', but it needs {stages} counts that add up to the model's "
            f"{layers} layers.",
            remedy,
        )
    if 0 in counts:
        model_class, _ = model.registry.resolve_model_cls(model.architectures, model)
        if not getattr(model_class, "takes_empty_stages", False):
            fewer = f"The nearest that works is --pipeline-parallel-size {layers}."
            raise StartupError(
                "A pipeline stage would have no layer, which this model does not allow.",
                fewer if stages > layers else remedy,
            )
