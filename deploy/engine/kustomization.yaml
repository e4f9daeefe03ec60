apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [engine.yaml]
images:
  - {name: your-engine, newName: registry.example/your-engine}
