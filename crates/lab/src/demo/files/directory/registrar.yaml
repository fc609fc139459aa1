apiVersion: workload.nephio.org/v1alpha2
kind: NFDeployment
metadata:
  name: registrar
spec:
  provider: workload.farside.dev
  parametersRefs:
    - {apiVersion: workload.nephio.org/v1alpha1, kind: NFConfig, name: registrar}
---
apiVersion: workload.nephio.org/v1alpha1
kind: NFConfig
metadata:
  name: registrar
spec:
  configRefs:
    - apiVersion: farside.dev/v1alpha1
      kind: Workload
      spec:
        image: "@image@"
        command: [httpd, -f, -p, "8080", -h, /etc/nf]
        port: 8080
        graceSeconds: 1
