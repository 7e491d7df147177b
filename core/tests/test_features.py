"""The table of vLLM's features, against the installed vLLM."""

import dataclasses
import typing

import pytest
import vllm
from vllm.config import VllmConfig

from vllm_cairn import features


def has_path(config_class, path):
    name, _, rest = path.partition(".")
    fields = {field.name: field.type for field in dataclasses.fields(config_class)}
    if not rest or name == "hf_text_config":  # The rest is then the checkpoint's.
        return name in fields or hasattr(config_class, name)
    choices = typing.get_args(fields[name]) or [fields[name]]
    return has_path(next(filter(dataclasses.is_dataclass, choices)), rest)


@pytest.mark.parametrize("feature", features.FEATURES, ids=lambda feature: feature.name)
def test_each_feature_watches_a_setting_that_exists(feature):
    """A setting that vLLM renamed would read as off, and its flag would be ignored."""
    is_early = feature.name in ("kv_checksum", "model_share") and vllm.__version__ < "0.36"
    source, _, name = feature.setting.partition(".")
    if source == "env":
        assert name in vllm.envs.environment_variables
    elif source == "request":
        assert hasattr(vllm.SamplingParams(), name) or hasattr(vllm.PoolingParams(), name)
    else:
        assert has_path(VllmConfig, feature.setting) != is_early
