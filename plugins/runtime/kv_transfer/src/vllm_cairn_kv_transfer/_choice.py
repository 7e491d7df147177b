"""Which connectors a configuration names, and what they cannot do."""

from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_cairn import StartupError
from vllm_cairn.settings import Settings
from vllm_cairn_kv_transfer.connectors import PlaneConnector


def connectors_of(settings: Settings) -> list[tuple[KVTransferConfig, Any]]:
    """Each with its class. A `MultiConnector` stands for its children."""
    whole = settings.vllm_config.kv_transfer_config
    if whole is None or whole.kv_connector is None:
        return []
    parts = [whole]
    try:
        if whole.kv_connector == "MultiConnector":
            children = whole.get_from_extra_config("connectors", [])
            parts = [KVTransferConfig(**each) for each in children]
            for each in children:  # The scheduler goes by the whole's.
                each["kv_load_failure_policy"] = whole.kv_load_failure_policy
    except (TypeError, ValueError) as error:
        cause = f"One of the MultiConnector's `connectors` is wrong: {error}."
        raise StartupError(cause, "Write each like a --kv-transfer-config.") from error
    return [(each, _class_of(each, settings)) for each in parts]


def _class_of(transfer: KVTransferConfig, settings: Settings) -> Any:
    try:
        return KVConnectorFactory.get_connector_class(transfer)
    except (AttributeError, ImportError, ValueError) as error:
        name = str(transfer.kv_connector)
        raise StartupError(
            f"The KV connector {name} is not available: {str(error).rstrip('.')}.",
            settings.plugins.hint("connectors", name) or "Check its name and its module's path.",
        ) from error


def takes_layers(connector: type) -> bool:
    """Whether it takes each layer's cache as vLLM's own workers have it."""
    return not issubclass(connector, PlaneConnector)


def review(settings: Settings) -> None:
    config = settings.vllm_config
    model, parallel = config.model_config, config.parallel_config
    if model.runner_type == "pooling":
        cause = "The model pools, so its caches cannot be transferred."
        raise StartupError(cause, "Start without --kv-transfer-config.")
    for transfer, connector in connectors_of(settings):
        if not takes_layers(connector):
            connector.review(transfer, settings)
            continue
        one_file = transfer.kv_connector == "ExampleConnector"
        obstacles = {
            "the model has recurrent states": settings.is_recurrent,
            "the model has sparse attention": settings.is_sparse,
            "ranks share out a request's tokens": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "it would write every rank's heads to one file": one_file
            and parallel.tensor_parallel_size > 1,
        }
        scheduler = config.scheduler_config
        if one_file and not scheduler.long_prefill_token_threshold:  # It stores whole prompts only.
            scheduler.long_prefill_token_threshold = min(settings.max_tokens, settings.max_length)
        StartupError.raise_all(
            StartupError(
                f"With {transfer.kv_connector} the caches cannot be transferred, as {obstacle}.",
                "Name NixlConnector or MooncakeConnectorV1, or start without --kv-transfer-config.",
            )
            for obstacle in filter(obstacles.get, obstacles)
        )
