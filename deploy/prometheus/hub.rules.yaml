# All hubs of a fleet give the same figures, so each rule takes the highest. The job's name must end in `nodevet-hub`.
groups:
  - name: nodevet-hub
    rules:
      - alert: NodevetHubDown
        expr: absent(up{job=~".*nodevet-hub"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No hub answers, so silent nodes go unseen and no permits are given"}
      - alert: NodevetHubWithoutDatabase
        expr: max by (job, instance) (nodevet_hub_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The hub {{ $labels.instance }} can't use its database, and notifies nobody"}
      - alert: NodevetIncident
        expr: max by (job) (nodevet_hub_incidents{agreed="false"}) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "Many nodes have the same fault; see `nodevet fleet status`"}
      - alert: NodevetManyNodesOut
        expr: >-
          sum by (job) (max by (job, state) (nodevet_hub_nodes_out))
          / sum by (job) (max by (job, state) (nodevet_hub_nodes)) > 0.1
          and sum by (job) (max by (job, state) (nodevet_hub_nodes_out)) > 1
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "{{ $value | humanizePercentage }} of the nodes take no work, maintenance aside"}
      - alert: NodevetNodesSilent
        expr: max by (job) (nodevet_hub_nodes_out{state="silent"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Nodes with no heartbeat: {{ $value }}"}
      - alert: NodevetNodesNotReturned
        expr: max by (job) (nodevet_hub_nodes_not_returned) > 0
        labels: {severity: warning}
        annotations: {summary: "Nodes that are not back from maintenance: {{ $value }}"}
      - alert: NodevetNameClash
        expr: max by (job) (nodevet_hub_name_clashes) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Node names that several agents use: {{ $value }}; see `nodevet fleet status`"}
      - alert: NodevetNodesReloadFailed
        expr: max by (job) (nodevet_hub_nodes_reload_failed) > 0
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Nodes that run on their last good configuration: {{ $value }}"}
      - alert: NodevetFleetPaused
        expr: max by (job) (nodevet_hub_paused) == 1
        for: 12h
        labels: {severity: warning}
        annotations: {summary: "Repairs have been paused for 12 hours; `nodevet fleet resume` ends that"}
      - alert: NodevetNotificationsStuck
        expr: max by (job, target) (nodevet_hub_notifications_waiting) > 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "Notifications don't reach {{ $labels.target }}; the hub's log says why"}
      - alert: NodevetNotificationsDropped
        expr: max by (job, target) (increase(nodevet_hub_notifications_dropped_total[1h])) > 0
        labels: {severity: warning}
        annotations: {summary: "Notifications for {{ $labels.target }} were dropped; the hub's log says why"}
