
-- The installed view may use another role's division, which it found in the schema.
CREATE OR REPLACE VIEW headway.decoding AS
    SELECT *, round(messages_sent::numeric / nullif(sends, 0), 1) AS messages_per_send FROM headway.decoding_rows();
