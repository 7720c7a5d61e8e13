{{- $role := ternary "probing" "all" .Values.distortion.enabled }}
{{- $args := list "run" "--role" $role "--state" "/var/lib/dejavox" "--allow" "/etc/dejavox/allow.toml" }}
{{- $workers := dict "root" . "role" "worker" "values" .Values.workers "args" $args "port" 8080 }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "dejavox.metadata" $workers | nindent 2 }}
spec:
  replicas: {{ .Values.workers.replicas }}
  serviceName: {{ .Release.Name }}-worker
  podManagementPolicy: Parallel
  # Nothing expires the fingerprints on a volume whose worker has gone. Kafka has them all anyway.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Delete}
  selector:
    matchLabels:
      {{- include "dejavox.selector" $workers | nindent 6 }}
  template:
    {{- include "dejavox.pod" $workers | nindent 4 }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.workers.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.workers.storage | quote }}}
---
{{ include "dejavox.around" $workers }}
