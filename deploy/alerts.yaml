# Prometheus rules. They expect each cluster to be one job, and EskerNodeDown one that is named esker.
groups:
  - name: esker
    rules:
      - alert: EskerNodeDown
        expr: max by (job) (esker_nodes - esker_live_nodes) > 0 or count by (job) (up{job="esker"} == 0)
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: A node does not answer.
          runbook: docs/runbook.md#node-down
      - alert: EskerLeaderless
        expr: max by (job) (esker_leaderless_partitions) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Some partitions have no leader.
          runbook: docs/runbook.md#leaderless-partitions
      - alert: EskerUnderReplicated
        expr: max by (job) (esker_under_replicated_partitions) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Some partitions are short of a replica.
          runbook: docs/runbook.md#under-replicated-partitions
      - alert: EskerCoordinatorLeaderless
        expr: max by (job) (esker_leaderless_coordinators) > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The catalog or a shard of groups has no leader.
          runbook: docs/runbook.md#the-catalog-or-a-shard
      - alert: EskerCoordinatorUnderReplicated
        expr: max by (job) (esker_under_replicated_coordinators) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The catalog or a shard of groups is short of a voter.
          runbook: docs/runbook.md#the-catalog-or-a-shard
      - alert: EskerElections
        expr: increase(esker_elections_total[5m]) > 5 * (esker_leaders + 5)
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Leaders keep changing.
          runbook: docs/runbook.md#frequent-elections
      - alert: EskerCanaryFailing
        expr: rate(esker_canary_errors_total[3m]) / rate(esker_canary_probes_total[3m]) > 0.5
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The canary fails.
          runbook: docs/runbook.md#canary-failing
      - alert: EskerCanarySlow
        expr: rate(esker_canary_delay_seconds_sum[5m]) / rate(esker_canary_delay_seconds_count[5m]) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A record takes over a second to pass through.
          runbook: docs/runbook.md#slow-syncs
      - alert: EskerSlowSyncs
        expr: rate(esker_sync_seconds_sum[5m]) / rate(esker_sync_seconds_count[5m]) > 0.1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The disk is slow to sync.
          runbook: docs/runbook.md#slow-syncs
      - alert: EskerDiskFilling
        expr: esker_disk_full_seconds < 4 * 3600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The disk will be full within four hours.
          runbook: docs/runbook.md#disk-filling
      - alert: EskerDiskFull
        expr: esker_disk_room_bytes == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: The disk is full, and the node takes no new records.
          runbook: docs/runbook.md#disk-filling
      - alert: EskerDamage
        expr: esker_damaged_replicas > 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: A damaged replica has not been repaired.
          runbook: docs/runbook.md#damage
      - alert: EskerUploadsLate
        expr: esker_upload_overdue_seconds > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Records are late for the bucket.
          runbook: docs/runbook.md#uploads-late
      - alert: EskerStoreErrors
        expr: >-
          sum without (operation) (rate(esker_store_errors_total[5m]))
          / sum without (operation) (rate(esker_store_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Requests to the object store fail.
          runbook: docs/runbook.md#uploads-late
      - alert: EskerObjectsVanishing
        expr: increase(esker_store_objects_rewritten_total[1h]) > 0
        labels: { severity: critical }
        annotations:
          summary: Something other than Esker deletes objects from the bucket.
          runbook: docs/runbook.md#objects-vanishing
      - alert: EskerFallingBehind
        expr: max without (instance) (esker_lag_seconds > 600 and esker_lag_catch_up_seconds > 86400)
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A group or a queue is behind, and is not catching up.
          runbook: docs/runbook.md#falling-behind
      - alert: EskerUnreadExpiring
        expr: max without (instance) (esker_lag_retention_ratio) >= 0.75
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: Retention will delete records that have not been read.
          runbook: docs/runbook.md#unread-records-expiring
      - alert: EskerUnreadLost
        expr: max without (instance) (esker_lag_lost_records) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: Records were deleted before a group had read them.
          runbook: docs/runbook.md#unread-records-expiring
      - alert: EskerClockWrong
        expr: abs(esker_clock_skew_seconds) > 60
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A node's clock disagrees with the others.
          runbook: docs/runbook.md#clock-wrong
      - alert: EskerDeadLetters
        expr: max without (instance, state) (esker_queue_records{state="dead"}) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: A queue has dead letters.
          runbook: docs/runbook.md#dead-letters
      - alert: EskerQueueStuck
        expr: max without (instance) (esker_queue_paused + esker_queue_problems) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: A queue is paused, probing or held up.
          runbook: docs/runbook.md#queue-stuck
