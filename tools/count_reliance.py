"""Write into docs/installing.md how much the installed plugins rely on vLLM."""

import re
from pathlib import Path

from vllm_cairn_devtools import _upstream as upstream

DOCS = Path(__file__).parents[1] / "docs"

ours = {p: m for p, m in upstream.installed_packages().items() if p.startswith("vllm-cairn")}
names = upstream.count_names(upstream.survey(ours))
table = (DOCS / "architecture.md").read_text().partition("## What the adapter works around")[2]
overrides = len(re.findall(r"^\| ", table.partition("\n## ")[0], re.MULTILINE)) - 1

page = DOCS / "installing.md"
text = re.sub(r"\d+(?= names of vLLM)", str(names), page.read_text())
page.write_text(re.sub(r"\d+(?= overrides)", str(overrides), text))
print(f"{names} names, {overrides} overrides")
