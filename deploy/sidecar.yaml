# idem in front of an API that listens on port 9000 of the same pod. It needs Kubernetes 1.29 or later.
#
#   docker build -t registry.example/idem:1 .
#   kubectl create secret generic idem --from-literal=store='postgres://…'
apiVersion: apps/v1
kind: Deployment
metadata:
  name: payments
spec:
  replicas: 2
  selector:
    matchLabels: {app: payments}
  template:
    metadata:
      labels: {app: payments}
    spec:
      # 30 s for the API, which stops first. Then idem drains its clients and saves
      # its results, and may take --timeout and 15 s for each.
      terminationGracePeriodSeconds: 120
      initContainers:
        - name: idem
          image: registry.example/idem:1
          restartPolicy: Always # which makes it a sidecar
          args:
            - proxy
            - --upstream=http://127.0.0.1:9000
            - --listen=:8080
            - --admin=:9090
            - --timeout=30s
            - --grace=10s
          env:
            # A retry may reach any replica, so all must share one store, and one journal.
            - name: IDEM_STORE
              valueFrom:
                secretKeyRef: {name: idem, key: store}
          ports:
            - {name: guarded, containerPort: 8080}
            - {name: admin, containerPort: 9090}
          startupProbe: # opening the store may take 30 s
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 2
            failureThreshold: 20
          livenessProbe: # not /readyz: a restart would not mend the store, and would lose pending results
            httpGet: {path: /healthz, port: admin}
            timeoutSeconds: 3
          readinessProbe: # it gives the store 2 s
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 5
            timeoutSeconds: 3
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: idem-tmp, mountPath: /tmp} # for large request bodies
      containers:
        - name: api
          image: registry.example/payments:1
      volumes:
        - {name: idem-tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: payments
spec:
  selector: {app: payments}
  ports:
    - {port: 80, targetPort: 8080}
