apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports: [{port: 80, targetPort: 8080}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: gateway
          image: {{ .Values.image | quote }}
          command: [httpd, -f, -p, "8080", -h, /site]
          env:
            - {name: VERSION, value: {{ .Chart.Version | quote }}}
            - {name: SITE, value: {{ .Values.site | quote }}}
          livenessProbe:
            tcpSocket: {port: 8080}
          readinessProbe:
            httpGet: {path: /cgi-bin/status, port: 8080}
            periodSeconds: 1
          volumeMounts: [{name: pages, mountPath: /site/cgi-bin}]
      volumes:
        - name: pages
          configMap: {name: gateway, defaultMode: 0755}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: gateway
data:
  status: |
    #!/bin/sh
    count=$(wget -qO- http://directory/count) || { echo 'Status: 503 No directory'; echo; exit; }
    echo 'Content-Type: text/plain'
    echo
    echo "Beacon $VERSION at $SITE serves $count subscribers."
