# Puts the chart in the folder greeting on every site that has the label tier=demo.
apiVersion: farside.dev/v1alpha1
kind: AppSet
metadata:
  name: greeting
spec:
  selector:
    matchLabels: {tier: demo}
  template:
    package: greeting-1.0.0
    targetNamespace: greeting
    values:
      text: Hello from ${site.name}
  rollout:
    soak: 1s
