# Each alert is quiet for ten minutes of health, and then fires on its fault.
rule_files: [alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'esker_nodes{job="esker",instance="a"}', values: 3x30 }
      - { series: 'esker_live_nodes{job="esker",instance="a"}', values: 3x9 2x20 }
    alert_rule_test:
      - { alertname: EskerNodeDown, eval_time: 9m }
      - alertname: EskerNodeDown
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: critical, job: esker }
            exp_annotations:
              summary: A node does not answer.
              runbook: docs/runbook.md#node-down
  - interval: 1m
    input_series:
      - { series: 'esker_leaderless_partitions{job="esker",instance="a"}', values: 0x9 4x20 }
    alert_rule_test:
      - { alertname: EskerLeaderless, eval_time: 9m }
      - alertname: EskerLeaderless
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: critical, job: esker }
            exp_annotations:
              summary: Some partitions have no leader.
              runbook: docs/runbook.md#leaderless-partitions
  - interval: 1m
    input_series:
      - { series: 'esker_under_replicated_partitions{job="esker",instance="a"}', values: 0x9 4x20 }
    alert_rule_test:
      - { alertname: EskerUnderReplicated, eval_time: 9m }
      - alertname: EskerUnderReplicated
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker }
            exp_annotations:
              summary: Some partitions are short of a replica.
              runbook: docs/runbook.md#under-replicated-partitions
  - interval: 1m
    input_series:
      - { series: 'esker_leaderless_coordinators{job="esker",instance="a"}', values: 0x9 1x20 }
    alert_rule_test:
      - { alertname: EskerCoordinatorLeaderless, eval_time: 9m }
      - alertname: EskerCoordinatorLeaderless
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: critical, job: esker }
            exp_annotations:
              summary: The catalog or a shard of groups has no leader.
              runbook: docs/runbook.md#the-catalog-or-a-shard
  - interval: 1m
    input_series:
      - { series: 'esker_under_replicated_coordinators{job="esker",instance="a"}', values: 0x9 1x20 }
    alert_rule_test:
      - { alertname: EskerCoordinatorUnderReplicated, eval_time: 9m }
      - alertname: EskerCoordinatorUnderReplicated
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker }
            exp_annotations:
              summary: The catalog or a shard of groups is short of a voter.
              runbook: docs/runbook.md#the-catalog-or-a-shard
  - interval: 1m
    input_series:
      - { series: 'esker_elections_total{job="esker",instance="a"}', values: 0x9 0+50x20 }
      - { series: 'esker_leaders{job="esker",instance="a"}', values: 5x30 }
    alert_rule_test:
      - { alertname: EskerElections, eval_time: 9m }
      - alertname: EskerElections
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, instance: a }
            exp_annotations:
              summary: Leaders keep changing.
              runbook: docs/runbook.md#frequent-elections
  - interval: 1m
    input_series:
      - { series: 'esker_canary_errors_total{path="log",job="esker",instance="a"}', values: 0x9 0+4x20 }
      - { series: 'esker_canary_probes_total{path="log",job="esker",instance="a"}', values: 0+4x30 }
    alert_rule_test:
      - { alertname: EskerCanaryFailing, eval_time: 9m }
      - alertname: EskerCanaryFailing
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: critical, job: esker, instance: a, path: log }
            exp_annotations:
              summary: The canary fails.
              runbook: docs/runbook.md#canary-failing
  - interval: 1m
    input_series:
      - { series: 'esker_canary_delay_seconds_sum{job="esker",instance="a"}', values: 0x9 0+8x20 }
      - { series: 'esker_canary_delay_seconds_count{job="esker",instance="a"}', values: 0+4x30 }
    alert_rule_test:
      - { alertname: EskerCanarySlow, eval_time: 9m }
      - alertname: EskerCanarySlow
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, instance: a }
            exp_annotations:
              summary: A record takes over a second to pass through.
              runbook: docs/runbook.md#slow-syncs
  - interval: 1m
    input_series:
      - { series: 'esker_sync_seconds_sum{job="esker",instance="a"}', values: 0x9 0+50x20 }
      - { series: 'esker_sync_seconds_count{job="esker",instance="a"}', values: 0+100x30 }
    alert_rule_test:
      - { alertname: EskerSlowSyncs, eval_time: 9m }
      - alertname: EskerSlowSyncs
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, instance: a }
            exp_annotations:
              summary: The disk is slow to sync.
              runbook: docs/runbook.md#slow-syncs
  - interval: 1m
    input_series:
      - { series: 'esker_disk_full_seconds{job="esker",instance="a"}', values: 1000000000x9 9000x20 }
    alert_rule_test:
      - { alertname: EskerDiskFilling, eval_time: 9m }
      - alertname: EskerDiskFilling
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, instance: a }
            exp_annotations:
              summary: The disk will be full within four hours.
              runbook: docs/runbook.md#disk-filling
  - interval: 1m
    input_series:
      - { series: 'esker_disk_room_bytes{job="esker",instance="a"}', values: 500x9 0x20 }
    alert_rule_test:
      - { alertname: EskerDiskFull, eval_time: 9m }
      - alertname: EskerDiskFull
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: critical, job: esker, instance: a }
            exp_annotations:
              summary: The disk is full, and the node takes no new records.
              runbook: docs/runbook.md#disk-filling
  - interval: 1m
    input_series:
      - { series: 'esker_damaged_replicas{job="esker",instance="a"}', values: 0x9 1x20 }
    alert_rule_test:
      - { alertname: EskerDamage, eval_time: 9m }
      - alertname: EskerDamage
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: critical, job: esker, instance: a }
            exp_annotations:
              summary: A damaged replica has not been repaired.
              runbook: docs/runbook.md#damage
  - interval: 1m
    input_series:
      - { series: 'esker_upload_overdue_seconds{job="esker",instance="a"}', values: 0x9 0+60x20 }
    alert_rule_test:
      - { alertname: EskerUploadsLate, eval_time: 9m }
      - alertname: EskerUploadsLate
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, instance: a }
            exp_annotations:
              summary: Records are late for the bucket.
              runbook: docs/runbook.md#uploads-late
  - interval: 1m
    input_series:
      - { series: 'esker_store_errors_total{operation="put",job="esker",instance="a"}', values: 0x9 0+5x20 }
      - { series: 'esker_store_requests_total{operation="put",job="esker",instance="a"}', values: 0+10x30 }
    alert_rule_test:
      - { alertname: EskerStoreErrors, eval_time: 9m }
      - alertname: EskerStoreErrors
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, instance: a }
            exp_annotations:
              summary: Requests to the object store fail.
              runbook: docs/runbook.md#uploads-late
  - interval: 1m
    input_series:
      - { series: 'esker_store_objects_rewritten_total{job="esker",instance="a"}', values: 0x9 1x20 }
    alert_rule_test:
      - { alertname: EskerObjectsVanishing, eval_time: 9m }
      - alertname: EskerObjectsVanishing
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: critical, job: esker, instance: a }
            exp_annotations:
              summary: Something other than Esker deletes objects from the bucket.
              runbook: docs/runbook.md#objects-vanishing
  - interval: 1m
    input_series:
      - { series: 'esker_lag_seconds{name="g",job="esker",instance="a"}', values: 5x9 900x20 }
      - { series: 'esker_lag_catch_up_seconds{name="g",job="esker",instance="a"}', values: 1000000000x30 }
    alert_rule_test:
      - { alertname: EskerFallingBehind, eval_time: 9m }
      - alertname: EskerFallingBehind
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, name: g }
            exp_annotations:
              summary: A group or a queue is behind, and is not catching up.
              runbook: docs/runbook.md#falling-behind
  - interval: 1m
    input_series:
      - { series: 'esker_lag_retention_ratio{name="g",job="esker",instance="a"}', values: 0.5x9 0.8x20 }
    alert_rule_test:
      - { alertname: EskerUnreadExpiring, eval_time: 9m }
      - alertname: EskerUnreadExpiring
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: critical, job: esker, name: g }
            exp_annotations:
              summary: Retention will delete records that have not been read.
              runbook: docs/runbook.md#unread-records-expiring
  - interval: 1m
    input_series:
      - { series: 'esker_lag_lost_records{name="g",job="esker",instance="a"}', values: 0x9 70x20 }
    alert_rule_test:
      - { alertname: EskerUnreadLost, eval_time: 9m }
      - alertname: EskerUnreadLost
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, name: g }
            exp_annotations:
              summary: Records were deleted before a group had read them.
              runbook: docs/runbook.md#unread-records-expiring
  - interval: 1m
    input_series:
      - { series: 'esker_clock_skew_seconds{job="esker",instance="a"}', values: 1x9 -90x20 }
    alert_rule_test:
      - { alertname: EskerClockWrong, eval_time: 9m }
      - alertname: EskerClockWrong
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, instance: a }
            exp_annotations:
              summary: A node's clock disagrees with the others.
              runbook: docs/runbook.md#clock-wrong
  - interval: 1m
    input_series:
      - { series: 'esker_queue_records{queue="q",state="dead",job="esker",instance="a"}', values: 0x9 2x20 }
    alert_rule_test:
      - { alertname: EskerDeadLetters, eval_time: 9m }
      - alertname: EskerDeadLetters
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, queue: q }
            exp_annotations:
              summary: A queue has dead letters.
              runbook: docs/runbook.md#dead-letters
  - interval: 1m
    input_series:
      - { series: 'esker_queue_paused{queue="q",job="esker",instance="a"}', values: 0x9 1x20 }
      - { series: 'esker_queue_problems{queue="q",job="esker",instance="a"}', values: 0x30 }
    alert_rule_test:
      - { alertname: EskerQueueStuck, eval_time: 9m }
      - alertname: EskerQueueStuck
        eval_time: 29m
        exp_alerts:
          - exp_labels: { severity: warning, job: esker, queue: q }
            exp_annotations:
              summary: A queue is paused, probing or held up.
              runbook: docs/runbook.md#queue-stuck
