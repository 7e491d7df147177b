from vllm_cairn_testkit.architectures import check_architecture, tiny_architecture


def test_routers_get_this_kernel_and_the_other_layers_the_cpus(tmp_path):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2}
    counters = check_architecture(*tiny_architecture(tmp_path, "qwen3_moe", **sizes))
    assert set(counters["kernels"]["linear"]) == {"narrow", "cpu"}
