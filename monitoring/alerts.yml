# Prometheus alert rules for the metrics of queries.yml or pg_headway.collector.yml.

groups:
  - name: pg_headway
    rules:
      - alert: HeadwayStandbyUnprotected
        expr: headway_wal_sender_standby_unprotected == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A power cut can corrupt standby {{ $labels.application_name }}. Preload pg_headway there."
      - alert: HeadwayRecoveryUnprotected
        expr: headway_recovery_unprotected == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} replays WAL without page images, so a power cut can corrupt it. Preload pg_headway there, and do not set torn_page_protection to off."
      - alert: HeadwayDoubleWritesInactive
        expr: headway_feature_wanted{feature="double_writes"} > headway_feature_active{feature="double_writes"}
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Double writes are set and not active; headway.status says why."
      - alert: HeadwaySenderHeld
        expr: headway_wal_sender_held_bytes > 16 * 1024 * 1024
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application_name }} is held behind a synchronous quorum that is slow or absent."
      - alert: HeadwayStagingFull
        expr: rate(headway_double_writes_staging_waits[10m]) > 0.05 * rate(headway_double_writes_pages_written[10m])
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Page writes often wait. Raise pg_headway.double_write_buffers, or unset double_write_log_size."
      - alert: HeadwayApplyMostlySerial
        expr: rate(headway_apply_serial_transactions[10m]) > rate(headway_apply_parallel_transactions[10m]) + rate(headway_apply_inline_transactions[10m]) / 2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Subscription {{ $labels.subname }} (OID {{ $labels.subid }}) would gain from its pool, which cannot take most transactions; headway.apply has the causes."
