apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: directory-@site@
  labels: {function: beacon-@site@}
spec:
  sourceRef: {kind: GitRepository, name: beacon}
  path: directory
  targetNamespace: beacon
  kubeConfig:
    secretRef: {name: "@site@-kubeconfig"}
  interval: 10m
  prune: true
  wait: true
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: gateway-@site@
  labels: {function: beacon-@site@}
spec:
  chart:
    spec:
      chart: gateway
      version: 1.0.0
      sourceRef: {kind: HelmRepository, name: beacon}
  releaseName: gateway
  targetNamespace: beacon
  install: {createNamespace: true}
  values: {site: "@site@"}
  kubeConfig:
    secretRef: {name: "@site@-kubeconfig"}
  interval: 10m
  # Flux takes a fix only once the broken version has timed out.
  timeout: 1m
---
apiVersion: workload.nephio.org/v1alpha2
kind: NFDeployment
metadata:
  name: beacon-@site@
spec:
  selector:
    matchLabels: {function: beacon-@site@}
