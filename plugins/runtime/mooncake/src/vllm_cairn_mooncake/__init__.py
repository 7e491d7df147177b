"""KV connectors over Mooncake, under the names that vllm-ascend's users know."""

from vllm_cairn import hookimpl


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
