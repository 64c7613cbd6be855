# promtool test rules *.test.yaml
rule_files: [agent.rules.yaml]
tests:
  - name: a reboot, maintenance, a test, a warning, and faults that are observed or silenced are no alarm
    interval: 1m
    input_series:
      - {series: 'up{job="nodevet-agent", instance="a"}', values: 1 0x10 1x60}
      - {series: 'up{job="nodevet-agent", instance="m"}', values: 1x10 0x60}
      - {series: 'nodevet_maintenance{job="nodevet-agent", instance="m"}', values: 1x10 stale}
      - series: nodevet_fault{job="nodevet-agent", instance="m", severity="critical", shared="false", observed="false", silenced="false"}
        values: 1x10 stale
      - {series: 'nodevet_maintenance{job="nodevet-agent", instance="t"}', values: 0x70}
      - {series: 'nodevet_hold{job="nodevet-agent", instance="t", kind="test"}', values: 1x70}
      - series: nodevet_fault{job="nodevet-agent", instance="t", severity="critical", shared="false", observed="false", silenced="false"}
        values: 1x70
      - {series: 'nodevet_fault{severity="warning", shared="false", observed="false", silenced="false"}', values: 1x70}
      - {series: 'nodevet_fault{severity="critical", shared="false", observed="true", silenced="false"}', values: 1x70}
      - {series: 'nodevet_fault{severity="critical", shared="true", observed="false", silenced="true"}', values: 1x70}
      - {series: 'nodevet_check_outcome{check="gpu", outcome="unknown"}', values: 0x70}
      - {series: 'nodevet_config_reload_failed{instance="a"}', values: 0x10 1x2 0x57}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[70m])', eval_time: 70m, exp_samples: []}

  - name: a node's own fault names it, and a shared one is one alert
    interval: 1m
    input_series:
      - {series: 'up{job="nodevet-agent", instance="c"}', values: 0x20}
      - series: nodevet_fault{job="j", instance="a", subject="gpu:0000:3b:00", code="xid-79", remedy="reboot", severity="critical", shared="false", observed="false", silenced="false"}
        values: 1x10
      - series: nodevet_fault{job="j", instance="a", subject="mount:/scratch", code="hung", severity="critical", shared="true", observed="false", silenced="false"}
        values: 1x10
      - series: nodevet_fault{job="j", instance="b", subject="mount:/scratch", code="hung", severity="critical", shared="true", observed="false", silenced="false"}
        values: 1x10
      - {series: 'nodevet_check_outcome{job="j", instance="a", check="gpu", outcome="unknown"}', values: 1x70}
      - {series: 'nodevet_config_reload_failed{job="j", instance="a"}', values: 1x10}
      - {series: 'nodevet_config_reload_failed{job="j", instance="b"}', values: 0x10}
    alert_rule_test:
      - alertname: NodevetBadConfiguration
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: j, severity: warning}
            exp_annotations: {summary: "Agents that refused their configuration, and run on the last good one: 1"}
      - alertname: NodevetAgentDown
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: nodevet-agent, instance: c, severity: warning}
            exp_annotations: {summary: "The agent at c does not answer"}
      - alertname: NodevetFault
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: j, instance: a, subject: "gpu:0000:3b:00", code: xid-79, remedy: reboot, severity: warning}
            exp_annotations: {summary: "a has xid-79 on gpu:0000:3b:00; remedy: reboot"}
      - alertname: NodevetSharedFault
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: j, subject: "mount:/scratch", code: hung, severity: critical}
            exp_annotations: {summary: "Nodes with hung on mount:/scratch: 2"}
      - alertname: NodevetCheckCannotTell
        eval_time: 61m
        exp_alerts:
          - exp_labels: {job: j, check: gpu, severity: warning}
            exp_annotations: {summary: "Nodes on which the check gpu can't tell: 1"}
