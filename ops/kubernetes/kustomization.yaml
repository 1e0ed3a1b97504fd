# Needs KEDA, GPU nodes, ReadWriteMany storage and a Secret of your own: see docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# autoscaling.yaml names the namespace too, in the store's address.
namespace: tokenmill

labels:
  - pairs:
      app.kubernetes.io/name: tokenmill
    includeSelectors: true

resources:
  - namespace.yaml
  - storage.yaml
  - redis.yaml
  - api.yaml
  - chores.yaml
  - worker.yaml
  - autoscaling.yaml

# For vLLM in place of the built-in engine. Add `shards` to the list for a model with --shards.
# components: [vllm]

patches:
  - path: pod.yaml
    target:
      kind: Deployment

configMapGenerator:
  - name: settings
    literals:
      # The stream keys in autoscaling.yaml follow from the model's name. Change both together.
      - TOKENMILL_MODEL=HuggingFaceTB/SmolLM2-360M-Instruct
      - TOKENMILL_LOG_FORMAT=json

# Add a newName to each, for the registry that you pushed it to.
images:
  - name: tokenmill-api
    newTag: 0.1.0
  - name: tokenmill-gpu-worker
    newTag: 0.1.0
