# A lane's stream holds its waiting and its running jobs, and nothing else. With no consumerGroup
# a trigger reads the stream's length, so one job wakes the fleet and keeps it awake until it ends.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 2
  cooldownPeriod: 300
  advanced:
    # The lanes share the workers. Without a formula, only the longest would count.
    scalingModifiers:
      formula: interactive + background + batch
      metricType: AverageValue
      # Jobs for each worker: three quarters of a GPU worker's default --max-batch.
      target: "192"
      activationTarget: "0"
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 300
          policies:
            - {type: Percent, value: 25, periodSeconds: 60}
  # In braces is the model's pool: printf %s NAME | sha256sum | cut -c1-8
  # GET /v1/fleet shows the same keys.
  triggers:
    - name: interactive
      type: redis-streams
      authenticationRef: {name: redis}
      metadata:
        address: redis.tokenmill.svc:6379
        stream: tokenmill:{ffd15ef0}:queue:interactive
        streamLength: "192"
    - name: background
      type: redis-streams
      authenticationRef: {name: redis}
      metadata:
        address: redis.tokenmill.svc:6379
        stream: tokenmill:{ffd15ef0}:queue:background
        streamLength: "192"
    - name: batch
      type: redis-streams
      authenticationRef: {name: redis}
      metadata:
        address: redis.tokenmill.svc:6379
        stream: tokenmill:{ffd15ef0}:queue:batch
        streamLength: "192"
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: redis
spec:
  secretTargetRef:
    - {parameter: password, name: tokenmill, key: redis-password}
