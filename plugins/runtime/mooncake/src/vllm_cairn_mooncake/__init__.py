"""KV connectors over Mooncake, under the names that vllm-ascend's users know."""

from vllm_cairn import Series, hookimpl


@hookimpl
def cairn_connectors() -> dict[str, str]:
    return {
        "MooncakeConnectorV1": f"{__name__}._handover:MooncakeConnector",
        "MooncakeHybridConnector": f"{__name__}._handover:MooncakeConnector",
        "MooncakeLayerwiseConnector": f"{__name__}._handover:MooncakeLayerwiseConnector",
        "MooncakeStoreConnector": f"{__name__}._store:MooncakeStoreConnector",
        "MooncakeConnectorStoreV1": f"{__name__}._store:MooncakeStoreConnector",
        "AscendStoreConnector": f"{__name__}._store:MooncakeStoreConnector",
    }


@hookimpl
def cairn_series() -> list[Series]:
    return [
        Series("store_save_blocks", "Blocks saved to Mooncake's store."),
        Series("store_load_blocks", "Blocks loaded from Mooncake's store."),
        Series("store_saves_failed", "Saves to Mooncake's store that failed."),
        Series("store_loads_failed", "Loads from Mooncake's store that failed."),
    ]
