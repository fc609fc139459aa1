{{- $name := include "name" . }}
apiVersion: v1
kind: Service
metadata: {name: {{ $name }}, namespace: farside-system, labels: {{ include "labels" . }}}
spec:
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    - {name: webhook, port: 443, targetPort: 9443}
    - {name: receiver, port: 9292}
    - {name: metrics, port: 8080}
    {{- if eq .Values.role "hub" }}
    - {name: sites, port: 7443}
    - {name: proxy, port: 7444}
    {{- else }}
    - {name: push, port: 8082}
    {{- end }}
{{- if or .Values.sites.address .Values.proxy.address }}
---
apiVersion: v1
kind: Service
metadata:
  name: farside-sites
  namespace: farside-system
  labels: {{ include "labels" . }}
  annotations: {{ toJson .Values.sites.annotations }}
spec:
  type: {{ .Values.sites.serviceType }}
  selector: {app.kubernetes.io/name: {{ $name }}}
  ports:
    {{- range $port, $address := dict "sites" .Values.sites.address "proxy" .Values.proxy.address }}
    {{- if $address }}
    - name: {{ $port }}
      port: {{ include "port" $address }}
      targetPort: {{ $port }}
      {{- if eq $.Values.sites.serviceType "NodePort" }}
      nodePort: {{ include "port" $address }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
