{{- if .Values.distortion.enabled }}
{{- $args := list "run" "--role" "distortion" }}
{{- $distortion := dict "root" . "role" "distortion" "values" .Values.distortion "args" $args "port" 8080 }}
{{ include "dejavox.deployment" $distortion }}
---
{{ include "dejavox.around" $distortion }}
{{- end }}
