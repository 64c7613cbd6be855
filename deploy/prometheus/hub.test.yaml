# promtool test rules *.test.yaml
rule_files: [hub.rules.yaml]
tests:
  - name: one hub of two is enough, and maintenance is no alarm
    interval: 1m
    input_series:
      - {series: 'up{job="ns/nodevet-hub", instance="a"}', values: 0x60}
      - {series: 'up{job="ns/nodevet-hub", instance="b"}', values: 1x60}
      - {series: 'nodevet_hub_database_up{job="ns/nodevet-hub", instance="b"}', values: 1 0 1x58}
      - {series: 'nodevet_hub_nodes{job="ns/nodevet-hub", state="silent"}', values: 50x60}
      - {series: 'nodevet_hub_nodes_out{job="ns/nodevet-hub", state="silent"}', values: 0x60}
      - {series: 'nodevet_hub_incidents{job="ns/nodevet-hub", agreed="true"}', values: 1x60}
      - {series: 'nodevet_hub_notifications_waiting{job="ns/nodevet-hub", target="slack-1"}', values: 1x10 0x50}
      - {series: 'nodevet_hub_notifications_dropped_total{job="ns/nodevet-hub", target="slack-1"}', values: 3x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: two hubs that see the same trouble raise each alert once
    interval: 1m
    input_series:
      - {series: 'nodevet_hub_nodes{job="j", instance="a", state="healthy"}', values: 80x20}
      - {series: 'nodevet_hub_nodes{job="j", instance="a", state="silent"}', values: 20x20}
      - {series: 'nodevet_hub_nodes_out{job="j", instance="a", state="silent"}', values: 20x20}
      - {series: 'nodevet_hub_nodes_out{job="j", instance="b", state="silent"}', values: 20x20}
      - {series: 'nodevet_hub_incidents{job="j", instance="a", agreed="false"}', values: 1x20}
      - {series: 'nodevet_hub_incidents{job="j", instance="b", agreed="false"}', values: 1x20}
      - {series: 'nodevet_hub_nodes_not_returned{job="j", instance="a"}', values: 2x20}
      - {series: 'nodevet_hub_paused{job="j", instance="a"}', values: 1x730}
      - {series: 'nodevet_hub_name_clashes{job="j", instance="a"}', values: 1x20}
      - {series: 'nodevet_hub_nodes_reload_failed{job="j", instance="a"}', values: 3x20}
    alert_rule_test:
      - alertname: NodevetNameClash
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations: {summary: "Node names that several agents use: 1; see `nodevet fleet status`"}
      - alertname: NodevetNodesReloadFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations: {summary: "Nodes that run on their last good configuration: 3"}
      - alertname: NodevetManyNodesOut
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, severity: critical}
            exp_annotations: {summary: "20% of the nodes take no work, maintenance aside"}
      - alertname: NodevetNodesSilent
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations: {summary: "Nodes with no heartbeat: 20"}
      - alertname: NodevetIncident
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: j, severity: critical}
            exp_annotations: {summary: "Many nodes have the same fault; see `nodevet fleet status`"}
      - alertname: NodevetNodesNotReturned
        eval_time: 1m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations: {summary: "Nodes that are not back from maintenance: 2"}
      - {alertname: NodevetFleetPaused, eval_time: 11h, exp_alerts: []}
      - alertname: NodevetFleetPaused
        eval_time: 12h1m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations: {summary: "Repairs have been paused for 12 hours; `nodevet fleet resume` ends that"}

  - name: the hub's own trouble
    interval: 1m
    input_series:
      - {series: 'up{job="nodevet-hub", instance="a"}', values: 1x20 0x10}
      - {series: 'nodevet_hub_database_up{job="j", instance="a"}', values: 0x20}
      - {series: 'nodevet_hub_notifications_waiting{job="j", target="slack-1"}', values: 1x20}
      - {series: 'nodevet_hub_notifications_dropped_total{job="j", target="slack-1"}', values: 0x5 1x15}
    alert_rule_test:
      - alertname: NodevetHubDown
        eval_time: 27m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No hub answers, so silent nodes go unseen and no permits are given"}
      - alertname: NodevetHubWithoutDatabase
        eval_time: 3m
        exp_alerts:
          - exp_labels: {job: j, instance: a, severity: critical}
            exp_annotations: {summary: "The hub a can't use its database, and notifies nobody"}
      - alertname: NodevetNotificationsStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: j, target: slack-1, severity: critical}
            exp_annotations: {summary: "Notifications don't reach slack-1; the hub's log says why"}
      - alertname: NodevetNotificationsDropped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {job: j, target: slack-1, severity: warning}
            exp_annotations: {summary: "Notifications for slack-1 were dropped; the hub's log says why"}
