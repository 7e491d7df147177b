"""Reading a server's /metrics."""

import urllib.request

import attrs
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

__all__: list[str] = []


@attrs.frozen
class Scrape:
    text: str

    @classmethod
    def of(cls, url: str) -> "Scrape":
        with urllib.request.urlopen(f"{url}/metrics", timeout=60) as response:
            return cls(response.read().decode())

    @property
    def samples(self) -> list[Sample]:
        return [s for family in text_string_to_metric_families(self.text) for s in family.samples]

    def named(self, name: str, **labels: str) -> list[Sample]:
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def total(self, name: str, **labels: str) -> float:
        """The sum of the samples, of which there must be one at least."""
        samples = self.named(name, **labels)
        assert samples, f"There is no {name} with {labels}."
        return sum(sample.value for sample in samples)
