"""The workers' reports as Prometheus metric families."""

from collections.abc import Iterator, Sequence

import attrs
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from vllm_cairn import Series
from vllm_cairn.reports import Report

_WORKER = "model_name", "engine", "rank"


@attrs.frozen
class Families(Collector):
    model_name: str
    series: Sequence[Series]
    reports: Sequence[Report]
    age: float
    """That of the reports, in seconds."""

    def collect(self) -> Iterator[Metric]:
        text = "Time since the workers last reported. A busy engine answers between its steps."
        age = GaugeMetricFamily("cairn_report_age_seconds", text, labels=["model_name"])
        age.add_metric([self.model_name], self.age)
        yield age
        yield from self._kernels()
        yield from self._plugins()
        for each in self.series:
            yield self._declared(each)
            name, key = f"draft_{each.name}", f"draft_{each.key}"
            if any(key in report.statistics for report in self.reports):
                text = f"{each.help} For the draft model."
                yield self._declared(attrs.evolve(each, name=name, key=key, help=text))

    def _kernels(self) -> Iterator[Metric]:
        calls = CounterMetricFamily(
            "cairn_operation_calls",
            "Calls of an operation outside graph replays, by the provider of the kernel.",
            labels=[*_WORKER, "operation", "provider"],
        )
        portable = CounterMetricFamily(
            "cairn_portable_calls",
            "Those of the calls that no kernel took, and that ran as portable PyTorch.",
            labels=[*_WORKER, "operation"],
        )
        slow = GaugeMetricFamily(
            "cairn_slow_path_info",
            "An operation that has a kernel, and the setting that kept a call from it.",
            labels=[*_WORKER, "operation", "reason"],
        )
        for report in self.reports:
            worker = self._labels(report)
            for operation, counts in report.calls.items():
                portable.add_metric([*worker, operation], counts.get("portable", 0))
                for provider, count in counts.items():
                    calls.add_metric([*worker, operation, provider], count)
            for operation, reason in report.objections.items():
                slow.add_metric([*worker, operation, reason], 1)
        yield from (calls, portable, slow)

    def _plugins(self) -> Iterator[Metric]:
        text = "Cairn's core, vLLM, and the plugins that a worker uses."
        info = GaugeMetricFamily("cairn_plugin_info", text, labels=[*_WORKER, "plugin", "version"])
        for report in self.reports:
            for name, version in report.versions.items():
                info.add_metric([*self._labels(report), name, version], 1)
        yield info

    def _declared(self, series: Series) -> Metric:
        kind = GaugeMetricFamily if series.is_gauge else CounterMetricFamily
        family = kind(f"cairn_{series.name}", series.help, labels=_WORKER)
        for report in self.reports:
            value = report.statistics.get(series.key, 0)
            family.add_metric(self._labels(report), value * series.scale)
        return family

    def _labels(self, report: Report) -> list[str]:
        return [self.model_name, str(report.engine), str(report.rank)]
