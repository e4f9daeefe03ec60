# An engine with nothing of kernelpick installed. Copy the init container and the volume into your own.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: engine
spec:
  selector:
    matchLabels: {app: engine}
  template:
    metadata:
      labels: {app: engine}
    spec:
      enableServiceLinks: false
      initContainers:
        - name: fetch-aiter
          image: curlimages/curl:8.11.1
          workingDir: /tuned
          command:
            - sh
            - -ec
            - |
              curl --fail-with-body --silent --show-error --retry 5 --retry-connrefused --output files.tar \
                --header "Authorization: Bearer $KERNELPICK_TOKEN" \
                "$KERNELPICK_SOURCE/v1/export/aiter?target=$TARGET&channel=$KERNELPICK_CHANNEL" || { cat files.tar; exit 1; }
              tar -xf files.tar
              rm files.tar
          env:
            - {name: KERNELPICK_SOURCE, value: "http://kernelpick:8470"}
            - {name: KERNELPICK_CHANNEL, value: stable}
            - {name: KERNELPICK_TOKEN, valueFrom: {secretKeyRef: {name: kernelpick, key: token}}}
            - {name: TARGET, value: mi355x}
          volumeMounts:
            - {name: tuned, mountPath: /tuned}
      containers:
        - name: engine
          image: your-engine
          env:
            # One variable for each table that you have imported. It replaces all of AITER's own files for that table.
            - {name: AITER_CONFIG_GEMM_A8W8_BLOCKSCALE, value: /tuned/a8w8_blockscale_tuned_gemm.csv}
          resources:
            limits: {amd.com/gpu: 1}
          volumeMounts:
            - {name: tuned, mountPath: /tuned, readOnly: true}
      volumes:
        - {name: tuned, emptyDir: {}}
