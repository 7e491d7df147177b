"""Plugins of a third party, on a real engine."""

import re
from pathlib import Path

import pytest
from vllm import SamplingParams

from vllm_cairn import StartupError
from vllm_cairn_testkit.architectures import tiny_architecture
from vllm_cairn_testkit.checkpoints import tiny_checkpoint
from vllm_cairn_testkit.engines import engine, generate, refusal, statistics
from vllm_cairn_testkit.reference import TOLERANCE, Reference
from vllm_cairn_testkit.scenarios import CRAMPED, errors_by_scenario

PLAIN_DEVICE = """
    from vllm_cairn import DeviceOffer
    from vllm_cairn.caches import CacheLayout
    from vllm_cairn.device import PlainDevice

    class Apart(PlainDevice):
        def cache_layout(self, shape, block_size):
            return CacheLayout(block_size // 4, separate_kv=True)

    @hookimpl
    def cairn_devices():
        return [DeviceOffer("plain", lambda: Apart)]
"""


def sample(llm, count=12):
    params = SamplingParams(max_tokens=count, seed=3, top_p=0.9, top_k=30, ignore_eos=True)
    return list(generate(llm, [[5, 6, 7]], params)[0].outputs[0].token_ids)


@pytest.mark.parametrize("model", ["tiny_qwen3", "tiny_windowed"])
def test_a_device_without_kernels_gives_the_same_answers(
    model, install_plugin, monkeypatch, request
):
    path = request.getfixturevalue(model)
    with engine(path) as llm:
        native = sample(llm)
    install_plugin("plain", PLAIN_DEVICE)
    monkeypatch.setenv("CAIRN_DEVICE", "plain")
    with engine(path, **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(path))
        assert sample(llm) == native
        assert all(list(calls) == ["portable"] for calls in statistics(llm)["kernels"].values())
    assert all(error < TOLERANCE for error in errors.values()), errors


def test_a_stage_that_pads_composes_with_graphs(tiny_llama, install_plugin):
    install_plugin(
        "even",
        """
        from vllm_cairn.step import Stage

        class Even(Stage):
            padded = 0

            def lay_out(self, batch, proceed):
                self.padded += batch.size % 2
                return proceed(batch.padded([1] * (batch.size % 2)))[: batch.size]

            def statistics(self):
                return {"evened": self.padded}

        @hookimpl
        def cairn_stages():
            return [Even()]
        """,
    )
    with engine(tiny_llama, **CRAMPED) as llm:
        errors = errors_by_scenario(llm, Reference(tiny_llama))
        counters = statistics(llm)
    assert all(error < TOLERANCE for error in errors.values()), errors
    assert min(counters["evened"], counters["graph_replays"]) > 30


def test_a_filter_with_an_option(tiny_llama, install_plugin):
    install_plugin(
        "favour",
        """
        import attrs
        from vllm_cairn.sampling import LogitsFilter

        @attrs.frozen
        class Options:
            favourite: int = 0

        @attrs.frozen
        class Favour(LogitsFilter):
            token: int
            order = 250

            def wanted_by(self, params):
                return True

            def apply(self, logits, draws, tokens):
                for draw in draws:
                    logits[draw.index, self.token + draw.generated] += 100

        @hookimpl
        def cairn_options():
            return [Options]

        @hookimpl
        def cairn_logits_filters(settings):
            return [Favour(settings.options(Options).favourite)]
        """,
    )
    with engine(tiny_llama, additional_config={"favourite": 40}) as llm:
        assert sample(llm, 3) == [40, 41, 42]


def test_replacing_the_sampler(tiny_llama, install_plugin):
    install_plugin(
        "worst",
        """
        from vllm_cairn.sampling import Sampler

        class Worst(Sampler):
            def sample(self, logits, draws, tokens):
                return logits.argmin(-1), None

        @hookimpl
        def cairn_sampler():
            return Worst()
        """,
    )
    with engine(tiny_llama) as llm:
        assert sample(llm, 1) == [Reference(tiny_llama).logits([5, 6, 7])[-1].argmin()]


def test_replacing_the_weight_loader(tiny_llama, install_plugin):
    install_plugin(
        "negate",
        """
        from vllm_cairn.loading import WeightLoader

        class Negate(WeightLoader):
            def load(self, model, read_checkpoint):
                model.load_weights(
                    (name, -weight if name == "model.norm.weight" else weight)
                    for name, weight in read_checkpoint()
                )

        @hookimpl
        def cairn_weight_loader():
            return Negate()
        """,
    )
    with engine(tiny_llama) as llm:
        (output,) = generate(llm, [[5, 6, 7]], SamplingParams(max_tokens=1, temperature=0))
    assert output.outputs[0].token_ids == [Reference(tiny_llama).logits([5, 6, 7])[-1].argmin()]


def test_a_failed_step_reports_its_own_error(tiny_llama, install_plugin):
    install_plugin(
        "failing",
        """
        from vllm_cairn.sampling import Sampler

        class Failing(Sampler):
            def sample(self, logits, draws, tokens):
                raise ZeroDivisionError("the first cause")

        @hookimpl
        def cairn_sampler():
            return Failing()
        """,
    )
    with engine(tiny_llama) as llm, pytest.raises(ZeroDivisionError, match="the first cause"):
        sample(llm)


def test_graphs_on_a_device_that_cannot_capture(tiny_llama, install_plugin, monkeypatch):
    install_plugin("plain", PLAIN_DEVICE)
    monkeypatch.setenv("CAIRN_DEVICE", "plain")
    config = {"cudagraph_mode": "FULL"}
    with (
        pytest.raises(StartupError, match="cannot capture"),
        engine(tiny_llama, compilation_config=config),
    ):
        pass


def test_the_plugin_that_the_manual_shows(tiny_llama, install_plugin):
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    install_plugin("forbid", re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    with engine(tiny_llama, enforce_eager=True) as llm:

        def best(**extra):
            params = SamplingParams(max_tokens=1, temperature=0, extra_args=extra)
            return generate(llm, [[5, 6, 7]], params)[0].outputs[0].token_ids

        assert best(forbid="nonsense") == []
        assert best(forbid=best()[0]) not in (best(), [])


def attention(priority):
    return f"""
        from vllm_cairn_paged._layer import PagedAttention

        class Mine(PagedAttention):
            priority = {priority}

            @classmethod
            def accepts(cls, shape):
                return shape.window is not None

        @hookimpl
        def cairn_attention():
            return {{"decoder": Mine}}
    """


def test_each_layer_gets_the_best_attention_that_accepts_it(tiny_windowed, install_plugin):
    def providers(model):
        layers = (each.impl for each in model.modules() if hasattr(each, "impl"))
        return [type(layer.attention).__name__ for layer in layers]

    install_plugin("a", attention(1))
    with engine(tiny_windowed, enforce_eager=True) as llm:
        assert llm.apply_model(providers) == [["Mine", "PagedAttention"] * 2]
    install_plugin("b", attention(1))
    tie = "vllm-cairn-a and vllm-cairn-b both provide 'decoder' attention with priority 1"
    assert tie in refusal(tiny_windowed)


def test_a_variant_goes_to_no_provider_that_would_ignore_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CAIRN_PLUGINS", "-variants")
    message = refusal(tiny_checkpoint(tmp_path, "bloom"))
    assert "attention with alibi_slopes" in message
    assert "vllm-cairn-variants" in message


def test_claiming_a_quantized_cache_does_not_get_a_float_one(
    tiny_llama, install_plugin, tmp_path, monkeypatch
):
    monkeypatch.setenv("CAIRN_PLUGINS", "-int8_cache")
    install_plugin("a", "@hookimpl\ndef cairn_features(): return ['kv_quantization']")
    assert "with kv_cache_dtype" in refusal(tiny_llama, kv_cache_dtype="fp8")
    latent, _ = tiny_architecture(tmp_path / "latent", "deepseek_v3")
    assert "quantizes the caches" in refusal(latent, kv_cache_dtype="fp8")


def test_weight_transforms_nest_by_their_order(tiny_llama, install_plugin):
    install_plugin(
        "changes",
        """
        from vllm_cairn.loading import WeightTransform

        class Change(WeightTransform):
            def __init__(self, order, change):
                self.order, self.change = order, change

            def load(self, model, read_checkpoint, proceed):
                own, read = "model.norm.weight", read_checkpoint
                proceed(lambda: ((n, self.change(x) if n == own else x) for n, x in read()))

        @hookimpl
        def cairn_weight_transforms():
            return [Change(2, lambda x: x * 3), Change(1, lambda x: x + 1)]
        """,
    )
    with engine(tiny_llama, enforce_eager=True, quantization="w8a8") as llm:
        (loaded,) = llm.apply_model(lambda model: model.model.norm.weight.tolist())
    expected = (Reference(tiny_llama).module.model.norm.weight + 1) * 3
    assert loaded == pytest.approx(expected.tolist())
