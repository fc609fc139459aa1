apiVersion: v1
kind: Namespace
metadata:
  name: beacon
---
apiVersion: v1
kind: Service
metadata:
  name: directory
spec:
  selector: {app: directory}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: directory
spec:
  selector:
    matchLabels: {app: directory}
  template:
    metadata:
      labels: {app: directory}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: directory
          image: "@image@"
          command: [httpd, -f, -p, "8080", -h, /data]
          livenessProbe:
            tcpSocket: {port: 8080}
          readinessProbe:
            httpGet: {path: /count, port: 8080}
            periodSeconds: 1
          volumeMounts: [{name: data, mountPath: /data}]
      volumes:
        - name: data
          configMap: {name: subscribers}
