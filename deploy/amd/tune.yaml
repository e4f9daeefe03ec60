# One campaign. Put your own in place of quickstart, as from a ConfigMap.
apiVersion: batch/v1
kind: Job
metadata:
  name: kernelpick-tune-amd
spec:
  backoffLimit: 3
  template:
    spec:
      # A restart in the same pod finds the results that a failed upload left, and sends them.
      restartPolicy: OnFailure
      enableServiceLinks: false
      automountServiceAccountToken: false
      tolerations:
        - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tuner
          image: kernelpick-tuner
          command: [kernelpick, tune, quickstart, --server, "http://kernelpick:8470", --channel, canary]
          env:
            - {name: KERNELPICK_WRITE_TOKEN, valueFrom: {secretKeyRef: {name: kernelpick, key: write-token}}}
            - {name: KERNELPICK_CACHE, value: /cache}
          resources:
            requests: {cpu: "8", memory: 32Gi}
            limits: {amd.com/gpu: 1}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
# Each night, what the engines missed.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: kernelpick-misses-amd
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      template:
        spec:
          # A restart in the same pod finds the results that a failed upload left, and sends them.
          restartPolicy: OnFailure
          enableServiceLinks: false
          automountServiceAccountToken: false
          tolerations:
            - {key: amd.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: tuner
              image: kernelpick-tuner
              command: [kernelpick, tune, --from-traffic, --budget, 30m, --server, "http://kernelpick:8470", --channel, canary]
              env:
                - {name: KERNELPICK_WRITE_TOKEN, valueFrom: {secretKeyRef: {name: kernelpick, key: write-token}}}
                - {name: KERNELPICK_CACHE, value: /cache}
              resources:
                requests: {cpu: "8", memory: 32Gi}
                limits: {amd.com/gpu: 1}
              volumeMounts:
                - {name: cache, mountPath: /cache}
          volumes:
            - {name: cache, emptyDir: {}}
