"""Run recipes with the real msmodelslim, one for each line of JSON on the standard input.

A line is [recipe, msmodelslim's model type, source, target], and its answer on the standard output
is the job's exit status. msmodelslim changes torch and transformers as it imports, so this is a
process of its own, which forks for each job.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from quantize import TEXTS


def run(recipe, model_type, source, target):
    from msmodelslim.cli.__main__ import main

    with Path(f"{target}.log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    texts, file = Path(f"{target}.json"), Path(f"{target}.yaml")
    texts.write_text(json.dumps(TEXTS))
    is_first = recipe["apiversion"] == "modelslim_v0"
    for key in ("calib_dataset", "anti_dataset") if is_first else ("dataset",):
        recipe["spec"][key] = str(texts)
    file.write_text(json.dumps(recipe))
    sys.argv[1:] = ["quant", "--device", "cpu", "--model_type", model_type]
    sys.argv += ["--config_path", str(file), "--model_path", source, "--save_path", target]
    main()


if __name__ == "__main__":
    os.umask(0o027)  # It refuses files that others may write.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    import msmodelslim.cli.naive_quantization.__main__  # noqa: F401
    import transformers.modeling_utils  # noqa: F401

    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(target=run, args=json.loads(line))
        child.start()
        child.join()
        print(child.exitcode, file=answers, flush=True)
