"""What earlier starts on this host found out about the kernels."""

import hashlib
import json
import logging
import os
import sys
import zlib
from importlib import metadata
from itertools import islice
from pathlib import Path

import torch
from filelock import FileLock
from vllm import envs

import vllm_cairn
from vllm_cairn.device import Device
from vllm_cairn.settings import Settings
from vllm_cairn_ascend import _installation
from vllm_cairn_ascend._options import AscendOptions

_log = logging.getLogger("vllm.cairn.ascend")

_HCCL_VARIABLES = "HCCL_BUFFSIZE", "HCCL_INTRA_PCIE_ENABLE", "HCCL_INTRA_ROCE_ENABLE"


class Verdicts:
    """One file for each card and set of versions. Workers and engines on a host share it."""

    cases: dict[str, str]
    """The fault of each case that was tried here, which is empty if it passed."""

    dropped: dict[str, str]
    """The kernels that this start does without, each with the fault."""

    conclusive = True
    """Whether every case of this start could be tried."""

    def __init__(self, device: Device) -> None:
        self.stack = _stack(device)
        folder = os.environ.get("CAIRN_VERDICTS") or Path(envs.VLLM_CACHE_ROOT, "cairn-verdicts")
        self.file = Path(folder).expanduser() / f"{_digest(self.stack, *_code(device))}.json"
        self.start = _start(device.settings)
        self.cases, starts = self._read()
        self.settled = starts.get(self.start)
        """What was `dropped` when this engine last started, if it has."""
        self.dropped = {}

    def save(self, settled: bool = False) -> None:
        """If the start is `settled`, the next one like it needs no trial."""
        try:
            self.file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self.file.with_suffix(".lock")):
                cases, starts = self._read()
                # Another rank's pass does not clear this one's fault, nor the other way.
                cases |= {case: fault or cases.get(case, "") for case, fault in self.cases.items()}
                if settled:  # An engine like it may have met a fault on other cards of this host.
                    others = starts.get(self.start, {}).items()
                    starts[self.start] = {n: f for n, f in others if f in cases.values()}
                    starts[self.start] |= self.dropped
                whole = {"stack": self.stack, "cases": cases, "starts": starts}
                (draft := self.file.with_suffix(".new")).write_text(json.dumps(whole, indent=1))
                draft.replace(self.file)
        except OSError as error:
            _log.warning(
                "The kernels will be tried again at the next start, because %s. "
                "Set CAIRN_VERDICTS to a folder that this user may write to.",
                f"their verdicts cannot be saved ({error})",
            )

    def _read(self) -> tuple[dict[str, str], dict[str, dict[str, str]]]:
        try:
            whole = json.loads(self.file.read_bytes())
            return dict(whole["cases"]), {key: dict(each) for key, each in whole["starts"].items()}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}, {}  # Absent or damaged: nothing is lost but a trial's time.


def _stack(device: Device) -> str:
    """The card and the versions, as a report of a fault needs them."""
    below = [each for each in _installation.findings() if each.subject in ("CANN", "Ascend driver")]
    own = "vllm-cairn", "vllm-cairn-ascend", "vllm", "torch", "triton-ascend"
    found = ((name, each) for name in own for each in islice(metadata.distributions(name=name), 1))
    versions = (f"{name} {each.version}" for name, each in found)
    return "; ".join([device.describe(), *(f"{f.subject} {f.found}" for f in below), *versions])


def _code(device: Device) -> list[object]:
    """What else decides the code of a case. A clone's versions stay when its source moves."""
    plugins = sorted(metadata.entry_points(group="vllm_cairn"), key=lambda each: each.name)
    packages = (sys.modules.get(each.module.partition(".")[0]) for each in plugins)
    folders = [path for each in (vllm_cairn, *packages) for path in getattr(each, "__path__", ())]
    return [
        [(each.name, each.dist.version) for each in plugins if each.dist],
        [zlib.crc32(f.read_bytes()) for each in folders for f in sorted(Path(each).rglob("*.py"))],
        os.path.realpath(os.environ.get("ASCEND_HOME_PATH") or os.sep),
        device.settings.options(AscendOptions).weight_nz_mode,
        [os.environ.get(name) for name in _HCCL_VARIABLES],
    ]


def _start(settings: Settings) -> str:
    """Differs for engines that may make other calls. A needless difference costs two steps."""
    config = settings.vllm_config
    model, parallel, drafts = config.model_config, config.parallel_config, config.speculative_config
    models = [each for each in (model, drafts and drafts.draft_model_config) if each]
    parts = config.cache_config, config.scheduler_config, config.lora_config, drafts
    return _digest(
        [each.hf_config.to_json_string() for each in models],
        [_flags(each) for each in (*models, model.multimodal_config, *parts) if each],
        [item for item in _flags(parallel) if item[0].endswith(("_size", "_parallel"))],
        (config.additional_config, config.kv_transfer_config is None),
        [os.environ.get(name) for name in ("CAIRN_PLUGINS", *sorted(settings.variables))],
    )


def _flags(config: object) -> list[tuple[str, object]]:
    plain = str, int, float, torch.dtype
    return [item for item in sorted(vars(config).items()) if isinstance(item[1], plain)]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]
