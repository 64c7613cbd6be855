{{- define "agent.name" -}}
{{ include "nodevet.name" . }}-agent
{{- end }}

{{- define "agent.selector" -}}
app.kubernetes.io/name: nodevet
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: agent
{{- end }}

{{- define "agent.labels" -}}
{{ include "agent.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* These five give "true" or nothing. */}}
{{- define "agent.enforces" -}}
{{ if ne (dig "agent" "mode" "" .Values.agent.config) "observe" }}true{{ end }}
{{- end }}

{{- define "agent.evicts" -}}
{{ if and (include "agent.enforces" .) .Values.agent.config.kubernetes.evict }}true{{ end }}
{{- end }}

{{- define "agent.marksPods" -}}
{{ if or .Values.agent.config.kubernetes.evict .Values.agent.config.kubernetes.mark_pods }}true{{ end }}
{{- end }}

{{/* `upgrade --reuse-values` from an older chart brings no `mark_peers`. */}}
{{- define "agent.marksPeers" -}}
{{ if and (include "agent.marksPods" .) (dig "mark_peers" true .Values.agent.config.kubernetes) }}true{{ end }}
{{- end }}

{{- define "agent.servesMetrics" -}}
{{ if or .Values.agent.metrics.enabled .Values.agent.podMonitor.enabled }}true{{ end }}
{{- end }}

{{/* The keys of the taints that the agent sets or lifts, as a JSON list. */}}
{{- define "agent.taints" -}}
{{- $kubernetes := .Values.agent.config.kubernetes }}
{{- concat (list $kubernetes.taint $kubernetes.pending_taint) $kubernetes.startup_taints | compact | uniq | toJson }}
{{- end }}

{{/* nodevet.toml: the values, over what follows from the pod's layout. */}}
{{- define "agent.toml" -}}
{{- $ours := dict "agent" (dict "root" "/host" "guest_endpoint" "/run/nodevet/guests/agent.sock") }}
{{- with .Values.agent.driverRoot }}
  {{- $_ := set $ours.agent "driver_root" (clean (printf "/host/%s" .)) }}
{{- end }}
{{- if include "agent.servesMetrics" . }}
  {{- if .Values.agent.config.metrics }}
    {{- fail "agent.metrics and agent.podMonitor write the [metrics] table; use them or agent.config.metrics, not both" }}
  {{- end }}
  {{- $_ := set $ours "metrics" (dict "endpoint" (printf "0.0.0.0:%d" (int .Values.agent.metrics.port)) "plain_http" true) }}
{{- end }}
{{- if .Values.agent.fleet.secret }}
  {{- $hub := .Values.agent.fleet.endpoint }}
  {{- if and (not $hub) .Values.hub.enabled }}
    {{- $hub = printf "%s:%d" (include "hub.host" .) (int .Values.hub.port) }}
  {{- end }}
  {{- $hub = required "agent.fleet.secret needs agent.fleet.endpoint, or hub.enabled" $hub }}
  {{- $_ := set $ours "fleet" (dict "endpoint" $hub "ca" "/etc/nodevet-fleet/ca.crt" "token_file" "/etc/nodevet-fleet/fleet.token") }}
{{- else if and (or .Values.hub.enabled .Values.agent.fleet.endpoint) (not .Values.agent.config.fleet) }}
  {{- fail "set agent.fleet.secret to a Secret with ca.crt and fleet.token, so that the agents can report to the hub" }}
{{- end }}
{{- if kindIs "map" .Values.agent.config.repair }}
  {{- $reboot := list "nsenter" "--target=1" "--mount" "--" "systemctl" "reboot" }}
  {{- $_ := set $ours "repair" (dict "reboot_command" $reboot) }}
{{- end }}
{{- include "nodevet.toml" (mergeOverwrite $ours (deepCopy .Values.agent.config)) | trim }}
{{ end }}

{{/* The key of one of `agent.files` in the ConfigMap, where no slash is allowed. */}}
{{- define "agent.fileKey" -}}
{{ replace "/" ".." . }}
{{- end }}

{{/* The host's folders that are mounted at their own paths, by the volume's name. */}}
{{- define "agent.hostFolders" -}}
{{- $config := .Values.agent.config }}
{{- if $config.kubernetes.device_plugin }}
device-plugins: {path: {{ printf "%s/device-plugins" $config.kubernetes.kubelet_dir | clean | quote }}, type: Directory}
{{- end }}
{{- if or $config.kubernetes.device_plugin (include "agent.marksPods" .) (kindIs "map" $config.repair) }}
pod-resources: {path: {{ printf "%s/pod-resources" $config.kubernetes.kubelet_dir | clean | quote }}, type: Directory}
{{- end }}
{{- with ($config.agent | default dict).nfd_file }}
features: {path: {{ dir . | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- end }}
