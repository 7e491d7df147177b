# A server on one host's CPU. See docs/operating.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cairn
spec:
  replicas: 1
  progressDeadlineSeconds: 900
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: cairn}
  template:
    metadata:
      labels: {app: cairn}
    spec:
      terminationGracePeriodSeconds: 160  # preStop, --shutdown-timeout and 30 s to exit.
      shareProcessNamespace: true  # So that something reaps ended ranks.
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: server
          image: cairn-cpu:0.1.0
          args:
            - vllm
            - serve
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=120
            - --max-model-len=4096
            - --kv-cache-memory-bytes=1000000000
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:  # Allows 10 minutes.
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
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
            limits: {cpu: "4", memory: 6Gi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: cairn
  labels: {app: cairn}
spec:
  selector: {app: cairn}
  ports:
    - {name: http, port: 8000, targetPort: http}
