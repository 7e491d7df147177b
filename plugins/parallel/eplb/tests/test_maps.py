"""Files with maps, and the way from one map to the next."""

import json

import numpy as np
import pytest

from vllm_cairn import StartupError
from vllm_cairn_eplb import _maps
from vllm_cairn_eplb._policy import better_layout, transfers


def layer(*devices, number=0):
    listed = [{"device_id": n, "device_expert": own} for n, own in enumerate(devices)]
    return {"layer_id": number, "device_count": len(devices), "device_list": listed}


def text(*layers, count=None):
    return json.dumps({"moe_layer_count": count or len(layers), "layer_list": layers})


GOOD = layer([3, 0, 1], [2, 0, 3])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_map_is_read_by_its_numbers_and_written_back(tmp_path, encoding):
    second = layer([0, 1, 2], [3, 1, 2], number=1)
    reordered = second | {"device_list": second["device_list"][::-1]}
    (file := tmp_path / "map.json").write_text(text(reordered, GOOD), encoding)
    layers = _maps.read(str(file), experts=4, ranks=2).layers
    assert [each.tolist() for each in layers] == [[3, 0, 1, 2, 0, 3], [0, 1, 2, 3, 1, 2]]
    _maps.write(str(file), layers, ranks=2)
    assert json.loads(file.read_text()) == json.loads(text(GOOD, second))


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (text(GOOD)[:-9], "it is not JSON"),
        ("[]", "at its top level, it should be an object"),
        ('{"moe_layer_count": 1}', "at layer_list, field required"),
        (text(), "it has no layers"),
        (text(GOOD, count=2), "does not have 2 different layers"),
        (text(GOOD, GOOD), "does not have 2 different layers"),
        (text(layer([0, 1], [2, 3.5])), "device_list.1.device_expert.1, input should be a valid"),
        (text(layer([0], [1], [2], [3])), "layer 0 is for 4 ranks, and the experts have 2"),
        (text(GOOD | {"device_list": GOOD["device_list"][:1]}), "each of the devices 0 to 1"),
        (text(layer([0], [1, 2, 3])), "hold different numbers of experts"),
        (text(layer([0, 1, -1], [2, 3, 4])), "has expert -1, and the model has 0 to 3"),
        (text(layer([0, 1], [1, 3])), "no device of layer 0 holds expert 2"),
        (text(GOOD, layer([0, 1], [2, 3], number=1)), "differ in their number of redundant"),
    ],
)
def test_a_bad_map_is_refused(tmp_path, content, fault):
    (file := tmp_path / "map.json").write_text(content)
    with pytest.raises(StartupError, match=f"map.json cannot be used: .*{fault}"):
        _maps.read(str(file), experts=4, ranks=2)


def test_deepseeks_experts_on_32_ranks():
    old = np.arange(288) % 256
    demand = 1e6 / np.random.default_rng(0).permutation(np.arange(1, 257))  # Zipf's law.

    def loads(layout):
        return (demand / np.bincount(layout))[layout]

    def ratio(layout):
        return loads(layout).reshape(32, -1).sum(1).max() * 32 / demand.sum()

    new = better_layout(old, loads(old), ranks=32)
    print(f"{ratio(old):.2f}, then {ratio(new):.2f}")
    assert ratio(old) > 4
    assert ratio(new) < 1.2
    assert better_layout(new, loads(new), ranks=32) is new

    moved = old.copy()
    for source, target in transfers(old, new, ranks=32):
        moved[target] = old[source]
    assert moved.tolist() == new.tolist()
