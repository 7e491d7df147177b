# A prefiller and a decoder on two cards each, and the router that clients call.
# See docs/operating.md. This has not run on a card.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cairn-prefill
spec:
  replicas: 1
  progressDeadlineSeconds: 2100
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # Needs spare cards for one more pod.
  selector:
    matchLabels: {app: cairn-prefill}
  template:
    metadata:
      labels: {app: cairn-prefill, split: side}
    spec:
      terminationGracePeriodSeconds: 160  # preStop, --shutdown-timeout and 30 s to exit.
      shareProcessNamespace: true  # So that something reaps ended ranks.
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: server
          image: cairn-ascend:0.1.0
          args:
            - vllm
            - serve
            - /models/model
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=120
            - --served-model-name=model
            - --tensor-parallel-size=2
            - --max-model-len=16384
            - >-
              --kv-transfer-config={"kv_connector": "MooncakeConnectorV1", "kv_port": 30000,
              "kv_role": "kv_producer"}
          env:
            - name: VLLM_HOST_IP  # The address that the other side is given.
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # Allows 30 minutes.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            preStop:  # Serves on until the Service has stopped sending requests.
              sleep: {seconds: 10}
          resources:
            limits: {cpu: "16", memory: 128Gi, huawei.com/Ascend910: 2}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: card-addresses, mountPath: /etc/hccn.conf, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: cache
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: card-addresses
          hostPath: {path: /etc/hccn.conf, type: File}
---
apiVersion: v1
kind: Service
metadata:
  name: cairn-prefill
  labels: {app: cairn-prefill}
spec:
  selector: {app: cairn-prefill}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cairn-decode
spec:
  replicas: 1
  progressDeadlineSeconds: 2100
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # Needs spare cards for one more pod.
  selector:
    matchLabels: {app: cairn-decode}
  template:
    metadata:
      labels: {app: cairn-decode, split: side}
    spec:
      terminationGracePeriodSeconds: 160  # preStop, --shutdown-timeout and 30 s to exit.
      shareProcessNamespace: true  # So that something reaps ended ranks.
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: server
          image: cairn-ascend:0.1.0
          args:
            - vllm
            - serve
            - /models/model
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=120
            - --served-model-name=model
            - --tensor-parallel-size=2
            - --max-model-len=16384
            - >-
              --kv-transfer-config={"kv_connector": "MooncakeConnectorV1", "kv_port": 30000,
              "kv_role": "kv_consumer", "kv_load_failure_policy": "recompute"}
          env:
            - name: VLLM_HOST_IP  # The address that the other side is given.
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # Allows 30 minutes.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            preStop:  # Serves on until the Service has stopped sending requests.
              sleep: {seconds: 10}
          resources:
            limits: {cpu: "16", memory: 128Gi, huawei.com/Ascend910: 2}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: card-addresses, mountPath: /etc/hccn.conf, readOnly: true}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: cache
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
        - name: card-addresses
          hostPath: {path: /etc/hccn.conf, type: File}
---
apiVersion: v1
kind: Service
metadata:
  name: cairn-decode
  labels: {app: cairn-decode}
spec:
  selector: {app: cairn-decode}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cairn-router
spec:
  replicas: 1
  progressDeadlineSeconds: 2100
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: cairn-router}
  template:
    metadata:
      labels: {app: cairn-router, split: router}
    spec:
      terminationGracePeriodSeconds: 160
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: router
          image: cairn-ascend:0.1.0
          args:
            - vllm-router
            - --vllm-pd-disaggregation
            - --prefill=http://cairn-prefill:8000
            - --decode=http://cairn-decode:8000
            - --host=0.0.0.0
            - --port=8000
            - --worker-startup-timeout-secs=1800
            - --worker-startup-check-interval=5
            - --health-check-interval-secs=5
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # It listens once both sides answer.
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /liveness, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          lifecycle:
            preStop:  # Serves on until the Service has stopped sending requests.
              sleep: {seconds: 10}
          resources:
            limits: {cpu: "2", memory: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: cairn-router
  labels: {app: cairn-router}
spec:
  selector: {app: cairn-router}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Transfers are not authenticated, and use ports of Mooncake's choosing.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: cairn-split
spec:
  podSelector:
    matchLabels: {split: side}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {split: side}
    - from:
        - podSelector:
            matchLabels: {split: router}
        - namespaceSelector:  # Prometheus, for /metrics.
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: http}
