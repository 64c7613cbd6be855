{{- if .Values.hub.enabled }}
apiVersion: v1
kind: Service
metadata: {{- include "hub.metadata" . | nindent 2 }}
spec:
  type: {{ .Values.hub.serviceType }}
  selector: {{- include "hub.selector" . | nindent 4 }}
  ports:
    - {name: https, port: {{ int .Values.hub.port }}, targetPort: https}
{{- end }}
