# For a model with --shards, whose backlog is in several streams on several stores. KEDA then reads
# the sums from the front ends. To use it, list it under `components` in ../kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: autoscaling.yaml
