# Prometheus rules for the series in docs/metrics.md.
groups:
  - name: cairn
    rules:
      - alert: CairnSlowPath
        expr: max by (job, instance, model_name, operation, reason) (cairn_slow_path_info) == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.operation }} runs as portable PyTorch: {{ $labels.reason }}."

      # Graphs hide the calls from the counter, so any call since the start is enough.
      - alert: CairnPortableAttention
        expr: >-
          sum by (job, instance, model_name, operation)
          (cairn_portable_calls_total{operation=~".*attention.*"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No kernel takes {{ $labels.operation }}. Run cairn plan with the server's flags."

      - alert: CairnKernelsDropped
        expr: max by (job, instance, model_name) (cairn_kernels_dropped) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Kernels failed their start-up trial. The server's log names them."

      - alert: CairnWorkersSilent
        expr: cairn_report_age_seconds > 120
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The workers have not answered for two minutes. A step may be stuck."

      - alert: CairnTransfersFailing
        expr: >-
          sum by (job, instance, model_name) (rate(cairn_kv_failed_loads_total[5m]))
          / sum by (job, instance, model_name) (rate(cairn_kv_loads_total[5m])) > 0.05
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Over 5% of the KV caches from prefillers do not arrive."
