{{- if .Values.serve.enabled }}
{{- $args := list "serve" "--jobs" (toString .Values.serve.jobs) }}
{{- $serve := dict "root" . "role" "serve" "values" .Values.serve "args" $args "port" 8470 }}
{{ include "dejavox.deployment" $serve }}
---
{{ include "dejavox.around" $serve }}
{{- end }}
