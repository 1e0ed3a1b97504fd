# A patch: what the pods of the front end, the chores and the workers have in common.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      automountServiceAccountToken: false
      # A Service called tokenmill would otherwise set TOKENMILL_PORT to a URL.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        # Not all ReadWriteMany storage applies this. See chown-volumes.yaml.
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tokenmill
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: tokenmill, key: redis-password}
            - name: TOKENMILL_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@redis:6379
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: tokenmill, key: hf-token, optional: true}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: cache}
        # On the node's disk, and not `medium: Memory`: chores sort a batch's results here.
        - name: tmp
          emptyDir: {}
