apiVersion: farside.dev/v1alpha1
kind: AppSet
metadata:
  name: siren
spec:
  selector: {}
  template:
    source:
      application: siren
      chart: {repository: "@charts@", name: pager, version: 0.1.0}
    timeout: 15s
    values:
      image: "@image@"
      message: This is ${site.name}
  sites:
    site-2:
      values: {replicas: 2}
  rollout:
    soak: 1s
