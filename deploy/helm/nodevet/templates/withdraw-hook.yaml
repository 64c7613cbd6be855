{{- /*
After the deletion, and not before it: the agents' rights are gone by then, so none can write anything back, not even
one that still runs on a node that is cut off. `upgrade --reuse-values` from an older chart brings no `withdraw`.
*/}}
{{- if dig "enabled" true (.Values.withdraw | default dict) }}
{{- $agent := .Values.agent }}
{{- $name := include "withdraw.name" . }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "withdraw.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "withdraw.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [nodes/status, pods/status], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [devicetaintrules], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "withdraw.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "withdraw.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
data:
  nodevet.toml: |
    {{- include "withdraw.toml" . | nindent 4 }}
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "withdraw.metadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
    helm.sh/hook-output-log-policy: hook-failed
  namespace: {{ .Release.Namespace | quote }}
spec:
  backoffLimit: 2
  template:
    metadata:
      labels: {{- merge (include "withdraw.labels" . | fromYaml) $agent.podLabels | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ $agent.priorityClassName | quote }}
      restartPolicy: Never
      hostNetwork: true  # as the agents have it: the pod network may be broken, or gone already
      enableServiceLinks: false
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {kubernetes.io/os: linux}
      {{- with $agent.nodeSelector }}
      affinity:
        nodeAffinity:
          # The agents' nodes have the image, but their pool may be empty by now.
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  {{- range $key, $value := . }}
                  - {key: {{ quote $key }}, operator: In, values: [{{ quote $value }}]}
                  {{- end }}
      {{- end }}
      tolerations: {{- include "withdraw.tolerations" . | nindent 8 }}
      containers:
        - name: withdraw
          image: {{ include "nodevet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [nodevet, withdraw, --all-nodes]
          env: {{ toJson $agent.extraEnv }}
          resources: {{ toJson $agent.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nodevet, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- range $agent.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        - {name: tmp, emptyDir: {}}
        {{- range $agent.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
