apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name | quote }}
data:
  dejavox.toml: {{ toJson .Values.settings }}
  allow.toml: {{ toJson .Values.allowList }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name | quote }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
