{{- $hub := .Values.hub }}
{{- if and $hub.enabled (not $hub.database.secret) (not $hub.storage.volume) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {{- include "hub.metadata" . | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep  # the fleet's history outlives the release
spec:
  accessModes: [ReadWriteOnce]
  {{- with $hub.storage.className }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ quote $hub.storage.size }}}
{{- end }}
