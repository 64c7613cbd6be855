{{- $monitor := .Values.hub.podMonitor }}
{{- if and .Values.hub.enabled $monitor.secret }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "hub.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "hub.labels" . | fromYaml) $monitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "hub.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: https
      scheme: https
      interval: {{ $monitor.interval | quote }}
      authorization:
        credentials: {name: {{ quote $monitor.secret }}, key: token}
      tlsConfig:
        serverName: {{ include "hub.host" . }}
        ca:
          secret: {name: {{ quote $monitor.secret }}, key: ca.crt}
{{- end }}
