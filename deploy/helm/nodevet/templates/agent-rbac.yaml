{{- $name := include "agent.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "agent.labels" . | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "agent.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, watch]}
  {{- if include "agent.writes" . }}
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
  {{- end }}
  {{- if and (include "agent.writes" .) (include "agent.seesPods" .) }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  {{- end }}
  {{- if include "agent.evicts" . }}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "agent.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- if include "agent.writes" . }}
---
# Events about a node belong in the namespace `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: default
  labels: {{- include "agent.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: default
  labels: {{- include "agent.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
