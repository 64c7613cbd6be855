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
  # Observe mode writes too: it lifts our marks, and shows what it would do.
  - {apiGroups: [""], resources: [nodes], verbs: [get, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [nvidia.com], resources: [clusterpolicies, nvidiadrivers], verbs: [list]}
  - {apiGroups: [amd.com], resources: [deviceconfigs], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, delete]}
  {{- if include "agent.enforces" . }}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [create]}
  {{- end }}
  {{- if include "agent.marksPods" . }}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  {{- end }}
  {{- if include "agent.evicts" . }}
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
