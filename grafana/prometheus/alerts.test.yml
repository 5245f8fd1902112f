# promtool test rules grafana/prometheus/alerts.test.yml
#
# Each alert is checked shortly before it is due, and once it is.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="walrelay",instance="a"}', values: 1x9 0x30}
      - {series: 'up{job="other",instance="b"}', values: 0x40}
    alert_rule_test:
      - {alertname: WalrelayDown, eval_time: 10m}
      - alertname: WalrelayDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, job: walrelay, severity: critical}
            exp_annotations:
              summary: "a does not answer scrapes."

  - interval: 1m
    input_series:
      - {series: 'walrelay_sync_quorum_missing{instance="a"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: WalrelayQuorumMissing, eval_time: 10m}
      - alertname: WalrelayQuorumMissing
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "a has too few synchronous standbys, so commits wait or the upstream keeps its WAL."

  - interval: 1m
    input_series:
      - {series: 'walrelay_sender_lag_seconds{instance="a",application_name="slow",stage="write"}', values: 0+60x30}
      - {series: 'walrelay_sender_lag_seconds{instance="a",application_name="archiver",stage="write"}', values: 1x30}
      - {series: 'walrelay_sender_lag_seconds{instance="a",application_name="archiver",stage="flush"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: WalrelayConsumerLagging, eval_time: 6m}
      - alertname: WalrelayConsumerLagging
        eval_time: 8m
        exp_alerts:
          - exp_labels: {instance: a, application_name: slow, severity: warning}
            exp_annotations:
              summary: "slow is more than a minute behind a."

  - interval: 1m
    input_series:
      - {series: 'walrelay_decoder_lag_bytes{instance="a"}', values: 1000x9 300000000x30}
    alert_rule_test:
      - {alertname: WalrelayDecoderLagging, eval_time: 14m}
      - alertname: WalrelayDecoderLagging
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The decoder of a is more than 256 MB behind, and so is every logical consumer."

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_lag_bytes{instance="a",slot="s"}', values: 100000000x40}
      - {series: 'walrelay_slot_position_bytes{instance="a",slot="s"}', values: 0+100x9 900x30}
      - {series: 'walrelay_slot_lag_bytes{instance="a",slot="idle"}', values: 0x40}
      - {series: 'walrelay_slot_position_bytes{instance="a",slot="idle"}', values: 5x40}
    alert_rule_test:
      - {alertname: WalrelaySlotStalled, eval_time: 25m}
      - alertname: WalrelaySlotStalled
        eval_time: 31m
        exp_alerts:
          - exp_labels: {instance: a, slot: s, severity: warning}
            exp_annotations:
              summary: "Slot s on a is behind and has not moved for 20 minutes."

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_safe_bytes{instance="a",slot="s"}', values: 100-10x10}
      - {series: 'walrelay_slot_retained_bytes{instance="a",slot="s"}', values: 0+10x10}
    alert_rule_test:
      - {alertname: WalrelaySlotNearItsCap, eval_time: 8m}
      - alertname: WalrelaySlotNearItsCap
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, slot: s, severity: warning}
            exp_annotations:
              summary: "Slot s on a has used four fifths of its cap, at which it is invalidated."

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_invalidated{instance="a",slot="s"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: WalrelaySlotInvalidated, eval_time: 9m}
      - alertname: WalrelaySlotInvalidated
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, slot: s, severity: critical}
            exp_annotations:
              summary: "Slot s on a is invalidated. `walrelay slots list` says why."

  - interval: 1m
    input_series:
      - {series: 'walrelay_schema_obstacles{instance="a",database="d"}', values: 1x9 2x30}
    alert_rule_test:
      - {alertname: WalrelaySchemaObstacle, eval_time: 9m}
      - alertname: WalrelaySchemaObstacle
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, database: d, severity: warning}
            exp_annotations:
              summary: "DDL in database d has created something that would stop a slot on a. The log says what."

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_stopped{instance="a",slot="s"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: WalrelaySlotStopped, eval_time: 9m}
      - alertname: WalrelaySlotStopped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, slot: s, severity: critical}
            exp_annotations:
              summary: "Slot s on a stopped at a change that cannot be decoded. `walrelay slots list` says which."

  - interval: 1m
    input_series:
      - {series: 'walrelay_disk_available_bytes{instance="a"}', values: 20-1x19}
      - {series: 'walrelay_disk_size_bytes{instance="a"}', values: 100x19}
    alert_rule_test:
      - {alertname: WalrelayDiskLow, eval_time: 15m}
      - alertname: WalrelayDiskLow
        eval_time: 17m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "Less than a tenth of the disk of a is free."

  # a fills, b is steady, and c would last but for its min_free_space.
  - interval: 1m
    input_series:
      - {series: 'walrelay_disk_available_bytes{instance="a"}', values: 520-2x60}
      - {series: 'walrelay_disk_available_bytes{instance="b"}', values: 200x60}
      - {series: 'walrelay_disk_available_bytes{instance="c"}', values: 610-1x60}
      - {series: 'walrelay_disk_min_free_bytes{instance="a"}', values: 0x60}
      - {series: 'walrelay_disk_min_free_bytes{instance="b"}', values: 0x60}
      - {series: 'walrelay_disk_min_free_bytes{instance="c"}', values: 0x10 300x50}
      - {series: 'walrelay_disk_size_bytes{instance="a"}', values: 1000x60}
      - {series: 'walrelay_disk_size_bytes{instance="b"}', values: 1000x60}
      - {series: 'walrelay_disk_size_bytes{instance="c"}', values: 1000x60}
    alert_rule_test:
      - {alertname: WalrelayDiskFillingUp, eval_time: 25m}
      - alertname: WalrelayDiskFillingUp
        eval_time: 27m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "At this rate a runs out of disk within 6 hours. `walrelay status` shows which slot holds most."
          - exp_labels: {instance: c, severity: warning}
            exp_annotations:
              summary: "At this rate c runs out of disk within 6 hours. `walrelay status` shows which slot holds most."

  - interval: 1m
    input_series:
      - {series: 'walrelay_disk_full{instance="a"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: WalrelayDiskFull, eval_time: 9m}
      - alertname: WalrelayDiskFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "a takes no WAL until there is room. Drop or advance the slots that hold the most."

  - interval: 1m
    input_series:
      - {series: 'walrelay_upstream_state{instance="a",state="streaming"}', values: 1x9 0x30}
      - {series: 'walrelay_upstream_state{instance="a",state="refused"}', values: 0x40}
    alert_rule_test:
      - {alertname: WalrelayUpstreamDown, eval_time: 10m}
      - alertname: WalrelayUpstreamDown
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, state: streaming, severity: critical}
            exp_annotations:
              summary: "a does not stream from its upstream, which keeps WAL for it. `walrelay status` says why."

  - interval: 1m
    input_series:
      - {series: 'walrelay_upstream_unacknowledged_bytes{instance="a"}', values: 1000x9 300000000x30}
    alert_rule_test:
      - {alertname: WalrelayUpstreamLagging, eval_time: 14m}
      - alertname: WalrelayUpstreamLagging
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The upstream of a keeps more than 256 MB of WAL for it."

  - interval: 1m
    input_series:
      - {series: 'walrelay_decoder_failing{instance="a"}', values: 0x9 1x30}
    alert_rule_test:
      - {alertname: WalrelayDecoderFailing, eval_time: 10m}
      - alertname: WalrelayDecoderFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "The decoder of a keeps failing, so no logical consumer gets changes. `walrelay status` says why."

  - interval: 1m
    input_series:
      - {series: 'walrelay_output_held_back_bytes{instance="a"}', values: 100x30}
      - {series: 'walrelay_decoder_lag_bytes{instance="a"}', values: 100x30}
      - {series: 'walrelay_decoded_wal_bytes_total{instance="a"}', values: 0+100x9 900x20}
    alert_rule_test:
      - {alertname: WalrelayOutputHeldBack, eval_time: 12m}
      - alertname: WalrelayOutputHeldBack
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "Logical consumers of a have waited 5 minutes for a slot in synchronized_standby_slots. Its log says which."

  - interval: 1m
    input_series:
      - {series: 'walrelay_archive_lag_seconds{instance="a"}', values: 20x9 80+60x20}
      - {series: 'walrelay_archive_timeout_seconds{instance="a"}', values: 60x30}
    alert_rule_test:
      - {alertname: WalrelayArchiveLagging, eval_time: 13m}
      - alertname: WalrelayArchiveLagging
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations:
              summary: "The archive of a is older than archive_timeout allows. `walrelay status` says why."

  - interval: 1m
    input_series:
      - {series: 'walrelay_slot_twin_ready{instance="a", slot="s"}', values: 1x9 0x30}
      - {series: 'walrelay_slot_ready{instance="b", slot="s"}', values: 1x9 0x30}
    alert_rule_test:
      - {alertname: WalrelaySlotWithoutTwin, eval_time: 14m}
      - alertname: WalrelaySlotWithoutTwin
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, slot: s, severity: warning}
            exp_annotations:
              summary: "No twin could take slot s over from a. `walrelay status` says why."
      - {alertname: WalrelaySlotNotReady, eval_time: 24m}
      - alertname: WalrelaySlotNotReady
        eval_time: 26m
        exp_alerts:
          - exp_labels: {instance: b, slot: s, severity: warning}
            exp_annotations:
              summary: "b lacks the data for slot s, which must first move on at a twin."

  - interval: 1m
    input_series:
      - {series: 'walrelay_reload_failed{instance="a"}', values: 0x9 1x10}
      - {series: 'walrelay_slot_waiting{instance="a", slot="s"}', values: 0x9 1x10}
    alert_rule_test:
      - {alertname: WalrelaySlotWaiting, eval_time: 14m}
      - alertname: WalrelaySlotWaiting
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, slot: s, severity: warning}
            exp_annotations:
              summary: "Slot s on a waits for the upstream to evaluate a row filter. `walrelay status` says why."
      - {alertname: WalrelayReloadFailed, eval_time: 14m}
      - alertname: WalrelayReloadFailed
        eval_time: 16m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "a kept its old settings and rules at a reload, and may not start again. Its log names the line."
