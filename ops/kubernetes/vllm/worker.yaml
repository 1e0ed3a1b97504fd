# A patch: the GPU goes to vLLM, and the worker attaches to it.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  template:
    spec:
      initContainers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          # A native sidecar is stopped only after the worker, which needs it to finish its jobs.
          restartPolicy: Always
          # vLLM cannot read NAME=SOURCE@REVISION, so the script takes it apart.
          command:
            - sh
            - -c
            - |
              source=${TOKENMILL_MODEL#*=}
              case $source in *@*) set -- --revision="${source#*@}" "$@" ;; esac
              exec vllm serve "${source%%@*}" "$@"
            - sh
          args:
            - --host=127.0.0.1
            - --port=8000
            - --enable-prompt-tokens-details
            - --structured-outputs-config.backend=guidance
            - --disable-uvicorn-access-log
            # vLLM does not state this, so change it together with the worker's --max-batch.
            - --max-num-seqs=256
            # Change it together with the limit on GPUs.
            - --tensor-parallel-size=1
          env:
            - name: TOKENMILL_MODEL
              valueFrom:
                configMapKeyRef: {name: settings, key: TOKENMILL_MODEL}
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenmill, key: hf-token, optional: true}
            - {name: HF_HOME, value: /cache/huggingface}
            # Compiled graphs and kernels go under it, and so outlast the pod.
            - {name: HOME, value: /cache}
            # The image has no account for the pod's user, and torch asks for its name.
            - {name: USER, value: tokenmill}
          # An httpGet would come from outside the pod, and vLLM listens on loopback alone.
          # The worker starts once this has passed. A download gets half an hour.
          startupProbe:
            exec:
              command:
                - python3
                - -c
                - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/health")
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          # /health still answers while the engine hangs. This route waits 20 s for its loop.
          livenessProbe:
            exec:
              command:
                - python3
                - -c
                - import urllib.request as r; r.urlopen("http://127.0.0.1:8000/health_generate")
            periodSeconds: 30
            timeoutSeconds: 25
            failureThreshold: 3
            # A hung engine would otherwise get the whole of the pod's time to stop.
            terminationGracePeriodSeconds: 10
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            # vLLM's image supports a user other than its own only in this group.
            runAsGroup: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            # ../pod.yaml declares it.
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      containers:
        - name: tokenmill
          image: tokenmill-api
          args:
            - worker
            - --engine=vllm
            - --engine-url=http://127.0.0.1:8000
            - --max-batch=256
            - --metrics-port=9100
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {nvidia.com/gpu: null, memory: 2Gi}
      volumes:
        # vLLM's processes talk through shared memory, of which a container has 64 MiB by default.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 8Gi}
