apiVersion: farside.dev/v1alpha1
kind: ProductInstance
metadata:
  name: "@name@"
spec:
  product: "@name@"
  version: 1.0.0
  registry:
    url: oci://registry.example/@name@
  size: Small
  settings:
    region: north
