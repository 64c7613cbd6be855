{{- define "withdraw.name" -}}
{{ include "nodevet.name" . | trunc 54 | trimSuffix "-" }}-withdraw
{{- end }}

{{- define "withdraw.labels" -}}
app.kubernetes.io/name: nodevet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: withdraw
{{- end }}

{{/* Each object of the hook goes again, whether the Job succeeds or fails. The last line is an annotation. */}}
{{- define "withdraw.metadata" -}}
name: {{ include "withdraw.name" . }}
labels: {{- include "withdraw.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded,hook-failed
{{- end }}

{{/* Only what `withdraw` needs, so that a mistake in the rest of the configuration can't stop it. */}}
{{- define "withdraw.toml" -}}
{{- $kubernetes := pick .Values.agent.config.kubernetes "kubeconfig" "timeout" "taint" "pending_taint" "startup_taints" "evict" "mark_pods" }}
{{- include "nodevet.toml" (dict "agent" (dict "default_checks" false) "kubernetes" $kubernetes) | trim }}
{{- end }}

{{/*
The Job must run where every node is tainted, but never on a dead node, which a toleration of everything would allow.
Only a NoExecute taint tells a dead node from the others. So we name the other NoExecute taints, as far as we know them.
*/}}
{{- define "withdraw.tolerations" -}}
{{- $keys := append (include "agent.taints" . | fromJsonArray) "CriticalAddonsOnly" }}
{{- range (lookup "v1" "Node" "" "").items }}
  {{- range (.spec | default dict).taints }}
    {{- if and (eq .effect "NoExecute") (not (hasPrefix "node.kubernetes.io/" .key)) (not (has .key $keys)) }}
      {{- $keys = append $keys .key }}
    {{- end }}
  {{- end }}
{{- end -}}
- {operator: Exists, effect: NoSchedule}
# These two match no taint. Without them, the API server would add tolerations that do.
- {key: node.kubernetes.io/not-ready, value: never, effect: NoExecute}
- {key: node.kubernetes.io/unreachable, value: never, effect: NoExecute}
{{- range sortAlpha $keys }}
- {key: {{ quote . }}, operator: Exists}
{{- end }}
{{- range (.Values.withdraw | default dict).tolerations }}
- {{ toJson . }}
{{- end }}
{{- end }}
