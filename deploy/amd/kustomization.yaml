apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [tune.yaml]
images:
  # docker build --target tuner
  - {name: kernelpick-tuner, newName: registry.example/kernelpick-tuner}
