{{- define "hub.name" -}}
{{ include "nodevet.name" . }}-hub
{{- end }}

{{/* The name that its certificate must have. */}}
{{- define "hub.host" -}}
{{ include "hub.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "hub.selector" -}}
app.kubernetes.io/name: nodevet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: hub
{{- end }}

{{- define "hub.labels" -}}
{{ include "hub.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "hub.metadata" -}}
name: {{ include "hub.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "hub.labels" . | nindent 2 }}
{{- end }}

{{/* nodevet.toml: the values, and what follows from the pod's layout. */}}
{{- define "hub.toml" -}}
{{- $ours := dict "endpoint" "/run/nodevet/hub.sock" "state_dir" "/var/lib/nodevet-hub" "credentials" "/etc/nodevet-credentials" }}
{{- $_ := set $ours "listen" (printf "0.0.0.0:%d" (int .Values.hub.port)) }}
{{- include "nodevet.toml" (mergeOverwrite (dict "hub" $ours) (deepCopy .Values.hub.config)) | trim }}
{{ end }}
