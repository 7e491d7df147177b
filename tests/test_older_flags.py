"""Command lines from recipes for earlier releases of vLLM."""

import json

import pytest
from vllm import AsyncEngineArgs
from vllm.model_executor.model_loader import get_model_loader
from vllm.utils.argparse_utils import FlexibleArgumentParser


@pytest.fixture(scope="module")
def parser():
    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())


@pytest.fixture
def configured(parser, tiny_qwen3):
    def configure(*words):
        flags = parser.parse_args(["--model", tiny_qwen3, *words])
        return AsyncEngineArgs.from_cli_args(flags).create_engine_config()

    return configure


def test_a_task_is_a_runner_and_a_conversion(configured):
    model = configured("--task", "embed").model_config
    assert (model.runner_type, model.convert_type) == ("pooling", "embed")


@pytest.mark.parametrize("flag", ["--data-parallel-rank", "--data-parallel-start-rank"])
def test_the_only_engine_may_be_rank_0(configured, parser, flag):
    parallel = configured(flag, "0", "--data-parallel-size-local", "1").parallel_config
    assert not parallel.data_parallel_external_lb
    name = flag[2:].replace("-", "_")
    for words in (
        [flag, "0", "-dp", "2"],
        ["-dp", "2", flag, "0"],
        [flag, "0", flag, "1", "-dp", "2"],
    ):
        assert getattr(parser.parse_args(words), name) == words.count("1")


@pytest.mark.parametrize("order", [1, -1])
def test_threads_go_before_prefetching(configured, order):
    words = [
        '--model-loader-extra-config={"enable_multithread_load": "true"}',
        "--safetensors-load-strategy=prefetch",
    ]
    loading = configured(*words[::order]).load_config
    get_model_loader(loading)
    assert loading.model_loader_extra_config == {"enable_multithread_load": True}
    assert configured(words[1]).load_config.safetensors_load_strategy == "prefetch"


def test_yarn_on_the_command_line_lengthens_the_context(configured):
    plain = configured().model_config.max_model_len
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4}
    given = {"rope_parameters": rope | {"original_max_position_embeddings": plain}}
    assert configured("--hf-overrides", json.dumps(given)).model_config.max_model_len == 4 * plain
