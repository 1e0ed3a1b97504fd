# A patch: the front end and the chores refuse what vLLM cannot honour, even while no worker runs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      containers:
        - name: tokenmill
          env:
            - {name: TOKENMILL_ENGINE, value: vllm}
