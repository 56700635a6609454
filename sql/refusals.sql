-- An invalid value is refused with what would be valid, and changes nothing.
ALTER SYSTEM SET pg_headway.torn_page_protection = 'sometimes';
ALTER SYSTEM SET pg_headway.double_write_log_size = '1 furlong';
ALTER SYSTEM SET pg_headway.double_write_log_size = -1;
ALTER SYSTEM SET pg_headway.early_send = 'soon';
ALTER SYSTEM SET pg_headway.apply_workers = 1000;
SET pg_headway.apply_wrokers = 4;
SELECT count(*) FROM pg_file_settings WHERE sourcefile LIKE '%auto.conf' AND name LIKE 'pg_headway.%'
    AND setting IN ('sometimes', '1 furlong', 'soon', '1000');
