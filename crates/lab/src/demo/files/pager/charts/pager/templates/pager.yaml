apiVersion: apps/v1
kind: Deployment
metadata:
  name: pager
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app: pager}
  template:
    metadata:
      labels: {app: pager}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: pager
          livenessProbe: {exec: {command: [busybox, pidof, sleep]}}
          readinessProbe: {exec: {command: [busybox, pidof, sleep]}}
          image: {{ .Values.image | quote }}
          env:
            - {name: MESSAGE, value: {{ .Values.message | quote }}}
