{{- if .Values.hub.enabled }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "hub.metadata" . | nindent 2 }}
data:
  nodevet.toml: |
    {{- include "hub.toml" . | trim | nindent 4 }}
{{- end }}
