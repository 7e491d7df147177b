"""Core imports in one direction, and knows no plugin and no model."""

import graphlib
import re
from pathlib import Path

import grimp

import vllm_cairn

SOURCE = Path(vllm_cairn.__file__).parent
# GemmaRMSNorm is vLLM's name for a layer that many models have.
NAMES = re.compile(
    r"vllm[-_]cairn[-_](?!\{)\w|ascend|roberta|deepseek|dflash|dspark|eagle|flashcomm|gemma(?!RMSNorm)|glm|kimi"
    r"|llama|minimax|mistral|qwen|w8a8",
    re.IGNORECASE,
)


def test_there_is_no_import_cycle():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("vllm_cairn", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 50


def test_only_the_catalogue_names_a_plugin_or_a_model():
    files = [file for file in SOURCE.rglob("*.*") if file.suffix in (".json", ".py", ".toml")]
    found = {file.name: NAMES.findall(file.read_text()) for file in files}
    assert found.pop("catalogue.json")
    assert {name: words for name, words in found.items() if words} == {}
