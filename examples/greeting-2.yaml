# Another text, which reaches no site until a person approves.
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
      text: Good morning from ${site.name}
  rollout:
    soak: 1s
    canaries: {count: 1, approval: true}
