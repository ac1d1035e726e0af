# Example alert rules, for a scrape job named taskflow. Every web process reports the same values,
# so each rule takes the maximum over instances.
groups:
  - name: taskflow
    rules:
      - alert: TaskFlowUnreachable
        # Not `up == 0`, which says nothing once service discovery has dropped the last target.
        expr: absent(up{job="taskflow"} == 1)
        for: 2m
        annotations:
          summary: No web process is left or answers /metrics, or the database is down.
      - alert: TaskFlowNeedsAttention
        expr: max by (key) (taskflow_finding) == 1
        for: 1m
        annotations:
          summary: "TaskFlow reports the finding {{ $labels.key }}. /ops says why."
      - alert: TaskFlowQueueIsSlow
        expr: max by (queue) (taskflow_queue_oldest_wait_seconds) > 600 unless max by (queue) (taskflow_queue_paused) == 1
        for: 5m
        annotations:
          summary: "A run has waited over ten minutes in {{ $labels.queue }}."
      - alert: TaskFlowLeftInMaintenance
        expr: max(taskflow_maintenance) == 1
        for: 1h
        annotations:
          summary: Maintenance mode has been on for an hour.
