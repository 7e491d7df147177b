"""An MTP layer lies in the target's checkpoint, so a reload replaces it too."""

import shutil

import pytest
from safetensors.torch import load_file, save_file
from vllm import SamplingParams

from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.drafts import tiny_draft
from vllm_cairn_testkit.engines import engine, generate
from vllm_cairn_testkit.transcripts import SHORT_PROMPTS

pytestmark = pytest.mark.slow

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True)


@pytest.mark.parametrize("layout", [{}, {"pipeline_parallel_size": 2}], ids=["alone", "pp2"])
def test_from_a_folder_from_tensors_and_after_a_failure(tmp_path, layout):
    draft = tiny_draft(
        tmp_path / "new", "mtp", *tiny_architecture(tmp_path / "plain", "deepseek_v3")
    )
    trained = load_file(f"{draft.target}/model.safetensors")
    untrained = {name: x.flip(0) if "eh_proj" in name else x for name, x in trained.items()}
    broken = {name: x[:3] if "eh_proj" in name else x for name, x in trained.items()}
    for name, tensors in ("old", untrained), ("broken", broken):
        save_file(tensors, shutil.copytree(draft.target, tmp_path / name) / "model.safetensors")

    def accepted(**reloaded):
        if reloaded:
            llm.collective_rpc("reload_weights", kwargs=reloaded)
        before = llm.collective_rpc("cairn_statistics")[-1]["drafts_accepted"]
        generate(llm, SHORT_PROMPTS, GREEDY)
        return llm.collective_rpc("cairn_statistics")[-1]["drafts_accepted"] - before

    options = {"enforce_eager": True, "enable_prefix_caching": False, **layout}
    with engine(str(tmp_path / "old"), speculative_config=dict(draft.spec), **options) as llm:
        few, many = accepted(), accepted(weights_iterator=list(trained.items()))
        assert many > 2 * few + 2
        assert accepted(weights_iterator=list(untrained.items())) == few
        with pytest.raises(Exception, match=r"not replaced: .*eh_proj"):
            accepted(weights_path=str(tmp_path / "broken"))
        assert accepted() == accepted(weights_path=None) == few
        shutil.rmtree(tmp_path / "old")
        assert accepted(weights_path=draft.target) == many
