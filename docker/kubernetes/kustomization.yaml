# dataloader keygen docker/kubernetes/dataloader.key
# kubectl apply -k docker/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [coordinator.yaml, workers.yaml, trainer.yaml]
secretGenerator:
  - name: dataloader-key
    files: [dataloader.key]
images:
  - name: dataloader
    newName: dataloader  # where you pushed the image
    newTag: latest
