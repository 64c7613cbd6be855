apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "agent.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "agent.labels" . | nindent 4 }}
data:
  nodevet.toml: |
    {{- include "agent.toml" . | trim | nindent 4 }}
  {{- range $name, $text := .Values.agent.files }}
  {{ include "agent.fileKey" $name | quote }}: {{ toJson $text }}
  {{- end }}
