apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [server.yaml]
images:
  # docker build --target server
  - {name: kernelpick-server, newName: registry.example/kernelpick-server}
