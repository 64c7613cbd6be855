{{- $hub := .Values.hub }}
{{- if $hub.enabled }}
{{- if and (gt (int $hub.replicas) 1) (not $hub.database.secret) }}
  {{- fail "several hubs need PostgreSQL: set hub.database.secret, or hub.replicas to 1" }}
{{- end }}
{{- $credentials := required "set hub.credentialsSecret to a Secret of the folder `hub` from `nodevet hub credentials`" $hub.credentialsSecret }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "hub.metadata" . | nindent 2 }}
spec:
  replicas: {{ int $hub.replicas }}
  selector:
    matchLabels: {{- include "hub.selector" . | nindent 6 }}
  strategy:
    {{- if not $hub.database.secret }}
    type: Recreate  # two hubs can't share SQLite's file
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: {{ ternary 0 1 $hub.hostNetwork }}, maxUnavailable: {{ ternary 1 0 $hub.hostNetwork }}}
    {{- end }}
  template:
    metadata:
      labels: {{- merge (include "hub.labels" . | fromYaml) $hub.podLabels | toYaml | nindent 8 }}
      {{- $checksum := include "hub.toml" . | sha256sum }}
      annotations: {{- merge (dict "checksum/config" $checksum) $hub.podAnnotations | toYaml | nindent 8 }}
    spec:
      automountServiceAccountToken: false  # it never calls Kubernetes
      enableServiceLinks: false
      {{- if $hub.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      priorityClassName: {{ $hub.priorityClassName | quote }}
      terminationGracePeriodSeconds: 15
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson $hub.nodeSelector }}
      affinity: {{ toJson $hub.affinity }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "hub.selector" . | nindent 14 }}
      tolerations:
        # A fault that taints every node must not keep out the hub, which tells of it.
        {{- range include "agent.taints" . | fromJsonArray }}
        - {key: {{ quote . }}, operator: Exists}
        {{- end }}
        {{- range $hub.tolerations }}
        - {{ toJson . }}
        {{- end }}
      securityContext: {{ toJson $hub.podSecurityContext }}
      containers:
        - name: hub
          image: {{ include "nodevet.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [nodevet, hub]
          env:
            {{- with $hub.database.secret }}
            - name: NODEVET_HUB_DATABASE
              valueFrom: {secretKeyRef: {name: {{ quote . }}, key: {{ quote $hub.database.key }}}}
            {{- end }}
            {{- range $hub.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: https, containerPort: {{ int $hub.port }}}
          startupProbe:
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 300  # a migration may take minutes
          livenessProbe:  # a restart would not mend the database, so only readiness follows that
            httpGet: {path: /livez, port: https, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 15
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
            periodSeconds: 5
            timeoutSeconds: 15
          resources: {{ toJson $hub.resources }}
          securityContext: {{ toJson $hub.securityContext }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/nodevet, readOnly: true}
            - {name: credentials, mountPath: /etc/nodevet-credentials, readOnly: true}
            - {name: socket, mountPath: /run/nodevet}
            - {name: tmp, mountPath: /tmp}
            {{- if not $hub.database.secret }}
            - {name: state, mountPath: /var/lib/nodevet-hub}
            {{- end }}
            {{- if $hub.notifySecret }}
            - {name: notify, mountPath: /etc/nodevet-notify, readOnly: true}
            {{- end }}
            {{- range $hub.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ include "hub.name" . }}}}
        - {name: credentials, secret: {secretName: {{ quote $credentials }}, defaultMode: 0440}}
        - {name: socket, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- if not $hub.database.secret }}
        {{- $claim := dict "persistentVolumeClaim" (dict "claimName" (include "hub.name" .)) }}
        - {{ merge (dict "name" "state") ($hub.storage.volume | default $claim) | toJson }}
        {{- end }}
        {{- with $hub.notifySecret }}
        - {name: notify, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- range $hub.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
{{- end }}
