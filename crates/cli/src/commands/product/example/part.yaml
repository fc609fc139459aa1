apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas | default 1 }}
  selector:
    matchLabels: {app.kubernetes.io/instance: {{ .Release.Name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/instance: {{ .Release.Name }}}
      annotations:
        config: {{ .Values.config | default dict | toJson | quote }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      imagePullSecrets: {{ .Values.imagePullSecrets | default list | toJson }}
      containers:
        - name: main
          image: {{ .Values.image | quote }}
          imagePullPolicy: {{ .Values.imagePullPolicy | default "IfNotPresent" }}
          command: [httpd, -f, -p, "8080", -h, /www]
          readinessProbe:
            httpGet: {path: /, port: 8080}
            periodSeconds: 2
            timeoutSeconds: 10
          livenessProbe:
            tcpSocket: {port: 8080}
            timeoutSeconds: 10
          volumeMounts: [{name: page, mountPath: /www}]
      volumes:
        - name: page
          downwardAPI:
            items: [{path: index.html, fieldRef: {fieldPath: "metadata.annotations['config']"}}]
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
spec:
  selector: {app.kubernetes.io/instance: {{ .Release.Name }}}
  ports: [{port: 80, targetPort: 8080}]
