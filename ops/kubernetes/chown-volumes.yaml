# Gives the shared volumes to user 10001, on storage that ignores fsGroup. It runs as root, which the
# namespace forbids, so kustomization.yaml leaves it out. See "Volumes" in docs/deployment.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: chown-volumes
  namespace: tokenmill
spec:
  backoffLimit: 0
  ttlSecondsAfterFinished: 600
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: chown
          # The store's image, which has chown and needs no name of your own.
          image: valkey/valkey:9.1
          command: [chown, "10001:10001", /cache, /files]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [CHOWN]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: files, mountPath: /files}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: cache}
        - name: files
          persistentVolumeClaim: {claimName: files}
