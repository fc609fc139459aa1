apiVersion: apps/v1
kind: Deployment
metadata: {name: router}
spec:
  selector:
    matchLabels: {app: router}
  template:
    metadata:
      labels: {app: router}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: router
          image: "@image@"
          args: [telemetry, router, "--listen=0.0.0.0:57400"]
          readinessProbe:
            tcpSocket: {port: 57400}
            periodSeconds: 2
---
apiVersion: v1
kind: Service
metadata: {name: router}
spec:
  selector: {app: router}
  ports: [{port: 57400}]
---
apiVersion: operator.gnmic.dev/v1alpha1
kind: Cluster
metadata: {name: edge}
spec:
  image: "@image@"
---
apiVersion: operator.gnmic.dev/v1alpha1
kind: TargetProfile
metadata: {name: plain}
spec:
  encoding: JSON_IETF
---
apiVersion: operator.gnmic.dev/v1alpha1
kind: Target
metadata: {name: router}
spec:
  address: router:57400
  profile: plain
---
apiVersion: operator.gnmic.dev/v1alpha1
kind: Subscription
metadata: {name: octets}
spec:
  paths: [/interfaces/interface/state/counters/in-octets]
  mode: STREAM/SAMPLE
  sampleInterval: 5s
---
apiVersion: operator.gnmic.dev/v1alpha1
kind: Output
metadata: {name: page}
spec:
  type: prometheus
  config: {listen: ":9804"}
---
apiVersion: operator.gnmic.dev/v1alpha1
kind: Pipeline
metadata: {name: ports}
spec:
  clusterRef: edge
  enabled: true
  targetRefs: [router]
  subscriptionRefs: [octets]
  outputs:
    outputRefs: [page]
