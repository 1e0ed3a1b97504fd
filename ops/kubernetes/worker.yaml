apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # No replicas: KEDA sets them.
  progressDeadlineSeconds: 1800
  # The startup probe can pass just before the worker has joined the fleet.
  minReadySeconds: 5
  strategy:
    # An old worker finishes its jobs only if it sees a new one, so the new one must come first.
    # That takes a spare GPU. Without one, see "Rolling out new weights" in docs/deployment.md.
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/component: worker}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9100"
    spec:
      # --finish-seconds, for jobs whose weights no other worker has, and 30 s to stop.
      terminationGracePeriodSeconds: 330
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tokenmill
          image: tokenmill-gpu-worker
          args: [worker, --device=cuda, --metrics-port=9100]
          ports:
            - {name: metrics, containerPort: 9100}
          # The port opens before the model loads, and the engine's metrics appear after. Until
          # then the pod is not ready, which paces a rollout. A download gets half an hour.
          startupProbe:
            exec:
              command:
                - python
                - -c
                - |
                  import sys, urllib.request
                  metrics = urllib.request.urlopen("http://127.0.0.1:9100/metrics").read()
                  sys.exit(b"tokenmill_kv_cache_usage_perc" not in metrics)
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
          # A worker whose step hangs exits by itself. This is for one that cannot even do that.
          livenessProbe:
            httpGet: {path: /metrics, port: metrics}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: worker
spec:
  maxUnavailable: 25%
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app.kubernetes.io/component: worker}
