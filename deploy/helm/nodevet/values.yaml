# docs/schedulers/helm.md explains these.

image:
  repository: ""  # required: where you pushed the image
  tag: ""         # default: the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

agent:
  # The tables of nodevet.toml. The agent's rights, mounts and tolerations follow them.
  config:
    kubernetes:
      taint: nodevet.io/unhealthy
      pending_taint: nodevet.io/pending
      startup_taints: []
      evict: false
      mark_pods: false
      mark_peers: true
      device_plugin: false
      kubelet_dir: /var/lib/kubelet

  # More files for /etc/nodevet, by name: scripts, log rules, or conf.d/NAME.toml.
  files: {}

  # Folders of the host.
  driverRoot: ""  # only for an NVIDIA driver in an unusual place
  stateDir: /var/lib/nodevet
  socketDir: /run/nodevet

  fleet:
    secret: ""    # a Secret with ca.crt and fleet.token; with it, the agents report to a hub
    endpoint: ""  # NAME:PORT; default: this chart's hub

  # Confines each agent to its own node. Left out before Kubernetes 1.30.
  admissionPolicy: true

  metrics:
    enabled: false  # plain HTTP, on the node's addresses
    port: 9477
  podMonitor:
    enabled: false  # needs the Prometheus Operator; turns the metrics on
    interval: 30s
    labels: {}

  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  # A node in trouble gathers taints. If you narrow this, the agent still tolerates its own.
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  maxUnavailable: 10%

  # No limits: a throttled agent would take its own slowness for a hang.
  resources:
    requests:
      cpu: 20m
      memory: 128Mi

  # Only a privileged container may open the host's /dev/kmsg, and GPUs that weren't allocated to it.
  securityContext:
    privileged: true
    runAsUser: 0
    readOnlyRootFilesystem: true

  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# The Job that removes our taints, conditions and labels from every node, after `helm uninstall`.
withdraw:
  enabled: true
  tolerations: []  # for NoExecute taints that no node had at the last install or upgrade

hub:
  enabled: false
  credentialsSecret: ""  # required: a Secret of the folder `hub` that `nodevet hub credentials` made

  # The tables of its nodevet.toml. They go into a ConfigMap, so they may hold no secret.
  config:
    hub: {}
  notifySecret: ""  # its keys are files in /etc/nodevet-notify, for config.notify.urls_file and the like

  replicas: 1  # more need PostgreSQL
  database:
    secret: ""  # a Secret with PostgreSQL's URL; with none, SQLite on the volume below
    key: url
  storage:
    size: 10Gi
    className: ""  # default: the cluster's
    volume: {}     # any volume source, in place of the chart's claim

  port: 7443
  serviceType: ClusterIP
  hostNetwork: false
  podMonitor:
    secret: ""  # a Secret with ca.crt and a reader's `token`; needs the Prometheus Operator
    interval: 30s
    labels: {}

  nodeSelector:
    kubernetes.io/os: linux
  affinity: {}
  tolerations: []
  priorityClassName: ""
  resources:
    requests:
      cpu: 100m
      memory: 256Mi
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 65532
    runAsGroup: 65532
    fsGroup: 65532
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}

  podLabels: {}
  podAnnotations: {}
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []
