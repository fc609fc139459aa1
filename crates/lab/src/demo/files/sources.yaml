apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: beacon
spec:
  url: "@git@"
  ref: {branch: main}
  interval: 1m
---
apiVersion: source.toolkit.fluxcd.io/v1
kind: HelmRepository
metadata:
  name: beacon
spec:
  url: "@charts@"
  interval: 1m
