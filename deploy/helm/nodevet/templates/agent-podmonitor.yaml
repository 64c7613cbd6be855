{{- if .Values.agent.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "agent.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "agent.labels" . | fromYaml) .Values.agent.podMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "agent.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ .Values.agent.podMonitor.interval | quote }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
{{- end }}
