apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: subscribers
spec:
  sourceRef: {kind: GitRepository, name: beacon}
  path: directory/subscribers
  targetNamespace: default
  interval: 10m
  prune: true
---
apiVersion: workload.nephio.org/v1alpha2
kind: NFDeployment
metadata:
  name: beacon
spec:
  parametersRefs:
    - {apiVersion: kustomize.toolkit.fluxcd.io/v1, kind: Kustomization, name: subscribers}
