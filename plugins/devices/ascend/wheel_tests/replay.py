"""Hold a recording of the emulator against the real torch_npu. usage: replay.py FILE

It prints JSON: the faults found, and how each operator was checked.
"""

import inspect
import json
import sys
from collections import Counter
from functools import reduce
from pathlib import Path

import torch
import torch_npu


def build(value):
    if isinstance(value, list):
        return [build(item) for item in value]
    if isinstance(value, dict):
        dtype = getattr(torch, value["dtype"].removeprefix("torch."))
        if "shape" not in value:
            return dtype
        return torch.empty_strided(value["shape"], value["stride"], dtype=dtype, device="meta")
    return value


def outline(value):
    if isinstance(value, list | tuple):
        return [outline(item) for item in value]
    return value if value is None else (tuple(value.shape), value.dtype)


def check_call(entry):
    packet, _, overload = entry["operator"].partition(".")
    operator = getattr(getattr(torch_npu, packet), overload or "default")
    args, kwargs = build(entry["args"]), {k: build(v) for k, v in entry["kwargs"].items()}
    try:
        result = operator(*args, **kwargs)
    except NotImplementedError:  # The arguments fitted the schema, but there is no Meta kernel.
        return "schema"
    except TypeError as error:
        # They fitted, but the Meta kernel lacks a default that its own schema has.
        if "_meta() missing" not in str(error):
            raise
        return "schema"
    assert outline(result) == outline(build(entry["result"])), f"it returns {outline(result)}"
    return "meta"


def check_name(entry):
    real = reduce(getattr, entry["name"].split(".")[1:], torch_npu)
    if inspect.isfunction(real):
        parameters = list(inspect.signature(real).parameters)
        assert set(entry["parameters"]) <= set(parameters), f"it takes {parameters}"


def main():
    faults, checked = [], Counter()
    for line in sorted(set(Path(sys.argv[1]).read_text().splitlines())):
        entry = json.loads(line)
        try:
            if "name" in entry:
                check_name(entry)
                checked["names"] += 1
            elif "operator" in entry:
                checked[f"{entry['operator']}: {check_call(entry)}"] += 1
        except Exception as error:
            faults.append(f"{entry.get('name') or entry['operator']}: {error}"[:400])
    print(json.dumps({"faults": faults, "checked": checked}))


if __name__ == "__main__":
    main()
