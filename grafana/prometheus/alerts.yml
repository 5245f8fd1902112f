groups:
  - name: walrelay
    rules:
      - alert: WalrelayDown
        expr: up{job="walrelay"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: WalrelayReloadFailed
        expr: walrelay_reload_failed == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} kept its old settings and rules at a reload, and may not start again. Its log names the line."

      - alert: WalrelayQuorumMissing
        expr: walrelay_sync_quorum_missing == 1
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has too few synchronous standbys, so commits wait or the upstream keeps its WAL."

      # The earliest stage counts, because an archiver flushes only whole segments.
      - alert: WalrelayConsumerLagging
        expr: min without (stage) (walrelay_sender_lag_seconds) > 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application_name }} is more than a minute behind {{ $labels.instance }}."

      - alert: WalrelayDecoderLagging
        expr: walrelay_decoder_lag_bytes > 256 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The decoder of {{ $labels.instance }} is more than 256 MB behind, and so is every logical consumer."

      - alert: WalrelayDecoderFailing
        expr: walrelay_decoder_failing == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The decoder of {{ $labels.instance }} keeps failing, so no logical consumer gets changes. `walrelay status` says why."

      - alert: WalrelaySlotStalled
        expr: walrelay_slot_lag_bytes > 64 * 1024 * 1024 and changes(walrelay_slot_position_bytes[15m]) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} is behind and has not moved for 20 minutes."

      - alert: WalrelaySlotNearItsCap
        expr: walrelay_slot_safe_bytes < walrelay_slot_retained_bytes / 4
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} has used four fifths of its cap, at which it is invalidated."

      - alert: WalrelaySlotInvalidated
        expr: walrelay_slot_invalidated == 1
        labels: {severity: critical}
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} is invalidated. `walrelay slots list` says why."

      - alert: WalrelaySchemaObstacle
        expr: delta(walrelay_schema_obstacles[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "DDL in database {{ $labels.database }} has created something that would stop a slot on {{ $labels.instance }}. The log says what."

      - alert: WalrelaySlotStopped
        expr: walrelay_slot_stopped == 1
        labels: {severity: critical}
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} stopped at a change that cannot be decoded. `walrelay slots list` says which."

      - alert: WalrelaySlotWaiting
        expr: walrelay_slot_waiting == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Slot {{ $labels.slot }} on {{ $labels.instance }} waits for the upstream to evaluate a row filter. `walrelay status` says why."

      - alert: WalrelaySlotWithoutTwin
        expr: walrelay_slot_twin_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No twin could take slot {{ $labels.slot }} over from {{ $labels.instance }}. `walrelay status` says why."

      - alert: WalrelaySlotNotReady
        expr: walrelay_slot_ready == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} lacks the data for slot {{ $labels.slot }}, which must first move on at a twin."

      - alert: WalrelayDiskLow
        expr: walrelay_disk_available_bytes / walrelay_disk_size_bytes < 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Less than a tenth of the disk of {{ $labels.instance }} is free."

      # A new server fills max_wal_size and its history at full speed and then stops, so a trend
      # counts only once half of the disk is taken.
      - alert: WalrelayDiskFillingUp
        expr: >
          predict_linear(walrelay_disk_available_bytes[1h], 6 * 3600) < walrelay_disk_min_free_bytes
          and walrelay_disk_available_bytes - walrelay_disk_min_free_bytes < walrelay_disk_size_bytes / 2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At this rate {{ $labels.instance }} runs out of disk within 6 hours. `walrelay status` shows which slot holds most."

      - alert: WalrelayDiskFull
        expr: walrelay_disk_full == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} takes no WAL until there is room. Drop or advance the slots that hold the most."

      - alert: WalrelayUpstreamDown
        expr: walrelay_upstream_state{state="streaming"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not stream from its upstream, which keeps WAL for it. `walrelay status` says why."

      - alert: WalrelayUpstreamLagging
        expr: walrelay_upstream_unacknowledged_bytes > 256 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The upstream of {{ $labels.instance }} keeps more than 256 MB of WAL for it."

      - alert: WalrelayOutputHeldBack
        expr: walrelay_output_held_back_bytes > 0 and walrelay_decoder_lag_bytes > 0 and rate(walrelay_decoded_wal_bytes_total[2m]) == 0
        for: 3m
        labels: {severity: warning}
        annotations:
          summary: "Logical consumers of {{ $labels.instance }} have waited 5 minutes for a slot in synchronized_standby_slots. Its log says which."

      - alert: WalrelayArchiveLagging
        expr: walrelay_archive_lag_seconds > walrelay_archive_timeout_seconds
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The archive of {{ $labels.instance }} is older than archive_timeout allows. `walrelay status` says why."
