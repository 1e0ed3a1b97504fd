apiVersion: apps/v1
kind: Deployment
metadata:
  name: chores
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/component: chores}
  template:
    metadata:
      labels: {app.kubernetes.io/component: chores}
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        - name: tokenmill
          image: tokenmill-api
          args: [chores]
          env:
            - name: TOKENMILL_WEBHOOKS
              valueFrom:
                secretKeyRef: {name: tokenmill, key: webhooks, optional: true}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: files, mountPath: /data}
      volumes:
        - name: files
          persistentVolumeClaim: {claimName: files}
