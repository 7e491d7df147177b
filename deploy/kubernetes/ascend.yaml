# A server on two cards of one host. See docs/operating.md. This has not run on a card.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: cairn
spec:
  replicas: 1
  progressDeadlineSeconds: 2100
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}  # Needs spare cards for one more pod.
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
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models, readOnly: true}
        - name: cache
          emptyDir: {}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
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
