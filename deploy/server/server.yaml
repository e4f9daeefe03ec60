# The secret `kernelpick` holds db (a PostgreSQL URL), token, report-token and write-token. See docs/service.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: kernelpick
spec:
  replicas: 2
  selector:
    matchLabels: {app: kernelpick}
  template:
    metadata:
      labels: {app: kernelpick}
    spec:
      # The service's own variables would be named KERNELPICK_*, as our settings are.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001}
      initContainers:
        # Engines and tuners can name a channel only once it exists.
        - name: start-canary
          image: kernelpick-server
          command: [kernelpick, snapshot, start, canary]
          env:
            - {name: KERNELPICK_DB, valueFrom: {secretKeyRef: {name: kernelpick, key: db}}}
      containers:
        - name: server
          image: kernelpick-server
          command: [kernelpick, serve, --host, 0.0.0.0, --port, "8470"]
          env:
            - {name: KERNELPICK_DB, valueFrom: {secretKeyRef: {name: kernelpick, key: db}}}
            - {name: KERNELPICK_TOKEN, valueFrom: {secretKeyRef: {name: kernelpick, key: token}}}
            - {name: KERNELPICK_REPORT_TOKEN, valueFrom: {secretKeyRef: {name: kernelpick, key: report-token}}}
            - {name: KERNELPICK_WRITE_TOKEN, valueFrom: {secretKeyRef: {name: kernelpick, key: write-token}}}
            - {name: KERNELPICK_WRITE_CHANNEL, value: canary}
          ports:
            - {name: http, containerPort: 8470}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 500m, memory: 512Mi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true}
---
apiVersion: v1
kind: Service
metadata:
  name: kernelpick
spec:
  selector: {app: kernelpick}
  ports:
    - {name: http, port: 8470, targetPort: http}
