apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [tune.yaml]
images:
  # docker build --target tuner --build-arg TUNER_BASE=<your engine's CUDA image>
  - {name: kernelpick-tuner-cuda, newName: registry.example/kernelpick-tuner-cuda}
