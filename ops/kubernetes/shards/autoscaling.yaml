apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  # With several models, add model_name="NAME" to each selector.
  triggers:
    - name: interactive
      type: metrics-api
      metadata:
        url: http://api.tokenmill.svc:8000/metrics
        format: prometheus
        valueLocation: tokenmill_queue_unfinished_jobs{lane="interactive"}
        targetValue: "192"
    - name: background
      type: metrics-api
      metadata:
        url: http://api.tokenmill.svc:8000/metrics
        format: prometheus
        valueLocation: tokenmill_queue_unfinished_jobs{lane="background"}
        targetValue: "192"
    - name: batch
      type: metrics-api
      metadata:
        url: http://api.tokenmill.svc:8000/metrics
        format: prometheus
        valueLocation: tokenmill_queue_unfinished_jobs{lane="batch"}
        targetValue: "192"
