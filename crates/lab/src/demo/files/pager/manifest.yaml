schema: armada/Chart/v1
metadata: {schema: metadata/Document/v1, name: pager}
data:
  chart_name: pager
  release: pager
  namespace: pager
  source:
    type: tar
    location: http://172.17.0.1/helm_charts/starlingx/pager-0.1.0.tgz
    subpath: pager
  wait:
    timeout: 120
    labels: {app: pager}
  values:
    image: "@image@"
  dependencies: []
---
schema: armada/ChartGroup/v1
metadata: {schema: metadata/Document/v1, name: pager}
data:
  chart_group: [pager]
---
schema: armada/Manifest/v1
metadata: {schema: metadata/Document/v1, name: pager-manifest}
data:
  release_prefix: edge
  chart_groups: [pager]
