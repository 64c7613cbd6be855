{{- $agent := .Values.agent }}
{{- $folders := include "agent.hostFolders" . | fromYaml }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "agent.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "agent.selector" . | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0  # two agents can't share a node's store and sockets
      maxUnavailable: {{ toJson $agent.maxUnavailable }}
  template:
    metadata:
      labels: {{- merge (include "agent.labels" . | fromYaml) $agent.podLabels | toYaml | nindent 8 }}
      {{- $checksum := list (include "agent.toml" .) $agent.files | toJson | sha256sum }}
      annotations: {{- merge (dict "checksum/config" $checksum) $agent.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: {{ include "agent.name" . }}
      priorityClassName: {{ $agent.priorityClassName | quote }}
      hostNetwork: true  # it must start, and be heard, on a node whose pod network is broken
      dnsPolicy: ClusterFirstWithHostNet
      hostPID: true  # so the agent is not process 1, and the runtime reaps what its scripts leave behind
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson $agent.nodeSelector }}
      affinity: {{ toJson $agent.affinity }}
      tolerations:
        {{- range include "agent.taints" . | fromJsonArray }}
        - {key: {{ quote . }}, operator: Exists}
        {{- end }}
        {{- range $agent.tolerations }}
        - {{ toJson . }}
        {{- end }}
      containers:
        - name: agent
          image: {{ include "nodevet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [nodevet, serve, "--node=$(NODE_NAME)"]
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- range $agent.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          {{- if include "agent.servesMetrics" . }}
          ports:
            - {name: metrics, containerPort: {{ int $agent.metrics.port }}}
          {{- end }}
          # Status 1 is a verdict, from an agent that works. Only silence fails a probe.
          {{- $answers := list "sh" "-c" "nodevet gate --endpoint /run/nodevet/agent.sock; [ $? -le 1 ]" | toJson }}
          startupProbe:
            exec: {command: {{ $answers }}}
            periodSeconds: 2
            timeoutSeconds: 15
            failureThreshold: 90
          livenessProbe:
            exec: {command: {{ $answers }}}
            periodSeconds: 30
            timeoutSeconds: 15
            failureThreshold: 3
          resources: {{ toJson $agent.resources }}
          securityContext: {{ toJson $agent.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # With propagation, since the driver and network file systems may be mounted after we start.
            # Writable, for a mount's write probe.
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
            - {name: state, mountPath: /var/lib/nodevet}
            - {name: socket, mountPath: /run/nodevet}
            - {name: tmp, mountPath: /tmp}
            - {name: config, mountPath: /etc/nodevet, readOnly: true}
            {{- if $agent.fleet.secret }}
            - {name: fleet, mountPath: /etc/nodevet-fleet, readOnly: true}
            {{- end }}
            {{- range $name, $folder := $folders }}
            - {name: {{ $name }}, mountPath: {{ quote $folder.path }}}
            {{- end }}
            {{- range $agent.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: state, hostPath: {path: {{ quote $agent.stateDir }}, type: DirectoryOrCreate}}
        - {name: socket, hostPath: {path: {{ quote $agent.socketDir }}, type: DirectoryOrCreate}}
        - {name: tmp, emptyDir: {}}
        - name: config
          configMap:
            name: {{ include "agent.name" . }}
            defaultMode: 0555
            items:
              {{- range keys $agent.files | sortAlpha | concat (list "nodevet.toml") }}
              - {key: {{ include "agent.fileKey" . | quote }}, path: {{ quote . }}}
              {{- end }}
        {{- with $agent.fleet.secret }}
        - {name: fleet, secret: {secretName: {{ quote . }}, defaultMode: 0400}}
        {{- end }}
        {{- range $name, $folder := $folders }}
        - {name: {{ $name }}, hostPath: {{ toJson $folder }}}
        {{- end }}
        {{- range $agent.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
