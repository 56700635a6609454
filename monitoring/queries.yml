# Queries for postgres_exporter.  Each column becomes the metric NAME_COLUMN.

headway_feature:
  query: SELECT feature, active::int AS active, (setting NOT IN ('off', '0', 'full_pages'))::int AS wanted FROM headway.status
  metrics:
    - feature: {usage: LABEL, description: The feature}
    - active: {usage: GAUGE, description: Whether it is active}
    - wanted: {usage: GAUGE, description: Whether its setting asks for it}

# This one needs no extension, so it also finds a stock standby that reads an archive.
headway_recovery:
  query: SELECT (pg_is_in_recovery() AND NOT full_page_writes AND NOT EXISTS (SELECT FROM pg_settings WHERE name = 'pg_headway.torn_page_protection' AND setting <> 'off'))::int AS unprotected FROM pg_control_checkpoint()
  metrics:
    - unprotected: {usage: GAUGE, description: Whether this standby replays WAL without images and has no double writes}

headway_early_send:
  query: SELECT commits, standby_wait_ms / 1000::float8 AS standby_wait_seconds, wait_saved_ms / 1000::float8 AS wait_saved_seconds FROM headway.early_send
  metrics:
    - commits: {usage: COUNTER, description: Commits that waited for a standby}
    - standby_wait_seconds: {usage: COUNTER, description: How long they waited}
    - wait_saved_seconds: {usage: COUNTER, description: How much longer they would have waited without early send}

headway_wal_sender:
  query: SELECT application_name, pid, early_bytes, buffer_read_bytes, file_read_bytes, (CASE WHEN waiting_for_quorum THEN pg_current_wal_flush_lsn() - sent_lsn ELSE 0 END)::float8 AS held_bytes, (standby_protects_pages IS FALSE AND NOT (pg_control_checkpoint()).full_page_writes)::int AS standby_unprotected FROM headway.wal_senders JOIN pg_stat_replication USING (pid)
  metrics:
    - application_name: {usage: LABEL, description: The client}
    - pid: {usage: LABEL, description: The walsender}
    - early_bytes: {usage: COUNTER, description: WAL sent before its flush}
    - buffer_read_bytes: {usage: COUNTER, description: WAL read from wal_buffers}
    - file_read_bytes: {usage: COUNTER, description: WAL read from files}
    - held_bytes: {usage: GAUGE, description: Flushed WAL that waits for the quorum}
    - standby_unprotected: {usage: GAUGE, description: Whether its standby has neither images nor double writes}

headway_wal_receiver:
  query: SELECT early_bytes, bytes_discarded FROM headway.wal_receiver
  metrics:
    - early_bytes: {usage: COUNTER, description: WAL received before its confirmation}
    - bytes_discarded: {usage: COUNTER, description: Unconfirmed WAL that the primary lost}

headway_double_writes:
  query: SELECT pages_written, pages_restored, log_bytes, log_trims, staging_waits, wal_bytes_saved FROM headway.double_writes
  metrics:
    - pages_written: {usage: COUNTER, description: Pages written to the log}
    - pages_restored: {usage: GAUGE, description: Pages restored at the last start}
    - log_bytes: {usage: COUNTER, description: Bytes written to the log}
    - log_trims: {usage: COUNTER, description: Syncs of data files that freed the log}
    - staging_waits: {usage: COUNTER, description: Times that staging had no room}
    - wal_bytes_saved: {usage: COUNTER, description: The page images that stock would have logged}

headway_decoding:
  query: SELECT slot_name, snapshots_deferred, bytes_avoided, eager_bytes, messages_sent, sends, changes_skipped AS changes_skipped_total FROM headway.decoding
  metrics:
    - slot_name: {usage: LABEL, description: The slot}
    - snapshots_deferred: {usage: COUNTER, description: Snapshots not queued at a catalog commit}
    - bytes_avoided: {usage: COUNTER, description: What they would have taken}
    - eager_bytes: {usage: COUNTER, description: What was queued with the setting off}
    - messages_sent: {usage: COUNTER, description: Messages that walsenders have sent}
    - sends: {usage: COUNTER, description: The batches that carried them}
    - changes_skipped_total: {usage: COUNTER, description: Unpublished changes that were not queued}

# A name is in the encoding of its own database, and one label that is not UTF-8 fails a scrape.
headway_apply:
  query: SELECT subid::text, CASE WHEN subid IN (SELECT s.oid FROM pg_subscription s JOIN pg_database d ON d.oid = subdbid WHERE pg_encoding_to_char(encoding) = 'UTF8') THEN subname::text ELSE encode(replace(subname::text, chr(92), repeat(chr(92), 2))::bytea, 'escape') END AS subname, workers, inline_transactions, parallel_transactions, retries, serial_barrier + serial_oversized + serial_streamed + serial_schema + serial_no_pool + serial_replayed AS serial_transactions FROM headway.apply
  metrics:
    - subid: {usage: LABEL, description: The subscription's OID}
    - subname: {usage: LABEL, description: Its name}
    - workers: {usage: GAUGE, description: The size of its pool}
    - inline_transactions: {usage: COUNTER, description: Transactions that needed no pool}
    - parallel_transactions: {usage: COUNTER, description: Transactions that the pool applied}
    - retries: {usage: COUNTER, description: Merged transactions that were rolled back}
    - serial_transactions: {usage: COUNTER, description: Transactions that the pool could not take}
