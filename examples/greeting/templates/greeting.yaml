apiVersion: v1
kind: ConfigMap
metadata:
  name: greeting
data:
  text: {{ quote .Values.text }}
