# One alert for each node, for a cluster with no hub. The job's name must end in `nodevet-agent`.
groups:
  - name: nodevet-agent
    rules:
      - alert: NodevetAgentDown
        expr: >-
          up{job=~".*nodevet-agent"} == 0
          unless on (job, instance) last_over_time(nodevet_maintenance[1d]) == 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "The agent at {{ $labels.instance }} does not answer"}
      - alert: NodevetFault
        expr: >-
          max by (job, instance, subject, code, remedy)
          (nodevet_fault{severity="critical", observed="false", silenced="false", shared="false"})
          unless on (job, instance) (nodevet_maintenance == 1 or nodevet_hold{kind="test"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} has {{ $labels.code }} on {{ $labels.subject }}; remedy: {{ $labels.remedy }}"}
      - alert: NodevetSharedFault
        expr: >-
          count by (job, subject, code)
          (nodevet_fault{severity="critical", observed="false", silenced="false", shared="true"})
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Nodes with {{ $labels.code }} on {{ $labels.subject }}: {{ $value }}"}
      - alert: NodevetBadConfiguration
        expr: count by (job) (nodevet_config_reload_failed == 1)
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "Agents that refused their configuration, and run on the last good one: {{ $value }}"}
      - alert: NodevetCheckCannotTell
        expr: count by (job, check) (nodevet_check_outcome{outcome="unknown"} == 1)
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "Nodes on which the check {{ $labels.check }} can't tell: {{ $value }}"}
