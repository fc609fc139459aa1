apiVersion: v1
kind: ConfigMap
metadata:
  name: subscribers
data:
  count: "42"
