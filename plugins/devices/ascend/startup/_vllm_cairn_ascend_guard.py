"""Keeps `import torch` alive beside a torch_npu that cannot load. Python runs this as it starts.

torch imports torch_npu by itself, before vLLM loads any plugin. Without CANN that raises, and with
a CUDA build of torch it aborts the process. So at the first `import torch` this turns the automatic
import off: for vLLM, where Cairn imports torch_npu itself and can say what is wrong, and for any
other program only where that import is sure to die.
"""

import os
import sys


class _BeforeTorch:
    """An import finder that finds nothing."""

    done = False

    def find_spec(self, name: str, *_: object) -> None:
        if name != "torch" or self.done:
            return
        self.done = True
        from importlib.util import find_spec

        if find_spec("torch_npu") is None or "TORCH_DEVICE_BACKEND_AUTOLOAD" in os.environ:
            return
        ours = "vllm" in sys.modules or "vllm_cairn" in sys.modules
        from vllm_cairn_ascend._installation import problems

        if ours or problems():
            os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"


sys.meta_path.insert(0, _BeforeTorch())
