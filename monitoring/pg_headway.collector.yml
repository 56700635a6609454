# A collector for sql_exporter, with the metrics of queries.yml.

collector_name: pg_headway

metrics:
  - {metric_name: headway_feature_active, type: gauge, query_ref: headway_feature, key_labels: [feature], values: [active],
     help: Whether it is active}
  - {metric_name: headway_feature_wanted, type: gauge, query_ref: headway_feature, key_labels: [feature], values: [wanted],
     help: Whether its setting asks for it}
  - {metric_name: headway_recovery_unprotected, type: gauge, query_ref: headway_recovery, values: [unprotected],
     help: Whether this standby replays WAL without images and has no double writes}
  - {metric_name: headway_early_send_commits, type: counter, query_ref: headway_early_send, values: [commits],
     help: Commits that waited for a standby}
  - {metric_name: headway_early_send_standby_wait_seconds, type: counter, query_ref: headway_early_send, values: [standby_wait_seconds],
     help: How long they waited}
  - {metric_name: headway_early_send_wait_saved_seconds, type: counter, query_ref: headway_early_send, values: [wait_saved_seconds],
     help: How much longer they would have waited without early send}
  - {metric_name: headway_wal_sender_early_bytes, type: counter, query_ref: headway_wal_sender, key_labels: [application_name, pid], values: [early_bytes],
     help: WAL sent before its flush}
  - {metric_name: headway_wal_sender_buffer_read_bytes, type: counter, query_ref: headway_wal_sender, key_labels: [application_name, pid], values: [buffer_read_bytes],
     help: WAL read from wal_buffers}
  - {metric_name: headway_wal_sender_file_read_bytes, type: counter, query_ref: headway_wal_sender, key_labels: [application_name, pid], values: [file_read_bytes],
     help: WAL read from files}
  - {metric_name: headway_wal_sender_held_bytes, type: gauge, query_ref: headway_wal_sender, key_labels: [application_name, pid], values: [held_bytes],
     help: Flushed WAL that waits for the quorum}
  - {metric_name: headway_wal_sender_standby_unprotected, type: gauge, query_ref: headway_wal_sender, key_labels: [application_name, pid], values: [standby_unprotected],
     help: Whether its standby has neither images nor double writes}
  - {metric_name: headway_wal_receiver_early_bytes, type: counter, query_ref: headway_wal_receiver, values: [early_bytes],
     help: WAL received before its confirmation}
  - {metric_name: headway_wal_receiver_bytes_discarded, type: counter, query_ref: headway_wal_receiver, values: [bytes_discarded],
     help: Unconfirmed WAL that the primary lost}
  - {metric_name: headway_double_writes_pages_written, type: counter, query_ref: headway_double_writes, values: [pages_written],
     help: Pages written to the log}
  - {metric_name: headway_double_writes_pages_restored, type: gauge, query_ref: headway_double_writes, values: [pages_restored],
     help: Pages restored at the last start}
  - {metric_name: headway_double_writes_log_bytes, type: counter, query_ref: headway_double_writes, values: [log_bytes],
     help: Bytes written to the log}
  - {metric_name: headway_double_writes_log_trims, type: counter, query_ref: headway_double_writes, values: [log_trims],
     help: Syncs of data files that freed the log}
  - {metric_name: headway_double_writes_staging_waits, type: counter, query_ref: headway_double_writes, values: [staging_waits],
     help: Times that staging had no room}
  - {metric_name: headway_double_writes_wal_bytes_saved, type: counter, query_ref: headway_double_writes, values: [wal_bytes_saved],
     help: The page images that stock would have logged}
  - {metric_name: headway_decoding_snapshots_deferred, type: counter, query_ref: headway_decoding, key_labels: [slot_name], values: [snapshots_deferred],
     help: Snapshots not queued at a catalog commit}
  - {metric_name: headway_decoding_bytes_avoided, type: counter, query_ref: headway_decoding, key_labels: [slot_name], values: [bytes_avoided],
     help: What they would have taken}
  - {metric_name: headway_decoding_eager_bytes, type: counter, query_ref: headway_decoding, key_labels: [slot_name], values: [eager_bytes],
     help: What was queued with the setting off}
  - {metric_name: headway_decoding_messages_sent, type: counter, query_ref: headway_decoding, key_labels: [slot_name], values: [messages_sent],
     help: Messages that walsenders have sent}
  - {metric_name: headway_decoding_sends, type: counter, query_ref: headway_decoding, key_labels: [slot_name], values: [sends],
     help: The batches that carried them}
  - {metric_name: headway_decoding_changes_skipped_total, type: counter, query_ref: headway_decoding, key_labels: [slot_name], values: [changes_skipped_total],
     help: Unpublished changes that were not queued}
  - {metric_name: headway_apply_workers, type: gauge, query_ref: headway_apply, key_labels: [subid, subname], values: [workers],
     help: The size of its pool}
  - {metric_name: headway_apply_inline_transactions, type: counter, query_ref: headway_apply, key_labels: [subid, subname], values: [inline_transactions],
     help: Transactions that needed no pool}
  - {metric_name: headway_apply_parallel_transactions, type: counter, query_ref: headway_apply, key_labels: [subid, subname], values: [parallel_transactions],
     help: Transactions that the pool applied}
  - {metric_name: headway_apply_retries, type: counter, query_ref: headway_apply, key_labels: [subid, subname], values: [retries],
     help: Merged transactions that were rolled back}
  - {metric_name: headway_apply_serial_transactions, type: counter, query_ref: headway_apply, key_labels: [subid, subname], values: [serial_transactions],
     help: Transactions that the pool could not take}

queries:
  - query_name: headway_feature
    query: SELECT feature, active::int AS active, (setting NOT IN ('off', '0', 'full_pages'))::int AS wanted FROM headway.status
  - query_name: headway_recovery
    query: SELECT (pg_is_in_recovery() AND NOT full_page_writes AND NOT EXISTS (SELECT FROM pg_settings WHERE name = 'pg_headway.torn_page_protection' AND setting <> 'off'))::int AS unprotected FROM pg_control_checkpoint()
  - query_name: headway_early_send
    query: SELECT commits, standby_wait_ms / 1000::float8 AS standby_wait_seconds, wait_saved_ms / 1000::float8 AS wait_saved_seconds FROM headway.early_send
  - query_name: headway_wal_sender
    query: SELECT application_name, pid, early_bytes, buffer_read_bytes, file_read_bytes, (CASE WHEN waiting_for_quorum THEN pg_current_wal_flush_lsn() - sent_lsn ELSE 0 END)::float8 AS held_bytes, (standby_protects_pages IS FALSE AND NOT (pg_control_checkpoint()).full_page_writes)::int AS standby_unprotected FROM headway.wal_senders JOIN pg_stat_replication USING (pid)
  - query_name: headway_wal_receiver
    query: SELECT early_bytes, bytes_discarded FROM headway.wal_receiver
  - query_name: headway_double_writes
    query: SELECT pages_written, pages_restored, log_bytes, log_trims, staging_waits, wal_bytes_saved FROM headway.double_writes
  - query_name: headway_decoding
    query: SELECT slot_name, snapshots_deferred, bytes_avoided, eager_bytes, messages_sent, sends, changes_skipped AS changes_skipped_total FROM headway.decoding
  - query_name: headway_apply
    query: SELECT subid::text, CASE WHEN subid IN (SELECT s.oid FROM pg_subscription s JOIN pg_database d ON d.oid = subdbid WHERE pg_encoding_to_char(encoding) = 'UTF8') THEN subname::text ELSE encode(replace(subname::text, chr(92), repeat(chr(92), 2))::bytea, 'escape') END AS subname, workers, inline_transactions, parallel_transactions, retries, serial_barrier + serial_oversized + serial_streamed + serial_schema + serial_no_pool + serial_replayed AS serial_transactions FROM headway.apply
