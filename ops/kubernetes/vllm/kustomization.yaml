# Runs vLLM in the worker's pods, in place of the built-in engine. To use it, uncomment `components`
# in ../kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

patches:
  - path: worker.yaml
  - path: engine-name.yaml
    target:
      kind: Deployment
