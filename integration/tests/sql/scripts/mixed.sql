-- Each line runs on PostgreSQL and through a relay. Both have the logical slots mix_a and mix_b,
-- made before the same changes, and the physical slot mix_p. Reading stops at :end,
-- before the transactions that these lines make.

-- Views, in any syntax.
WITH s AS (SELECT slot_name, plugin, active FROM pg_replication_slots WHERE slot_name ~ '^mix_') SELECT * FROM s ORDER BY 1
SELECT * FROM pg_replication_slots NATURAL JOIN (VALUES ('none'::name)) v (slot_name)
SELECT * FROM pg_catalog.pg_stat_replication, pg_stat_replication_slots, pg_stat_wal_receiver, pg_stat_activity WHERE 'a' ~ 'b'
SELECT pg_catalog.pg_replication_slots.slot_type FROM ONLY pg_catalog.pg_replication_slots WHERE slot_name ~ 'mix_p'
SELECT d.datname, k.owner FROM (pg_replication_slots s JOIN pg_database d ON d.oid = s.datoid) LEFT JOIN known k USING (slot_name) WHERE slot_name ~ '^mix_' ORDER BY slot_name
SELECT json_agg(n ORDER BY n) FROM pg_replication_slots AS s (n) WHERE n SIMILAR TO 'mix\_%'
SELECT slot_name, rank() OVER (ORDER BY slot_name DESC) FROM (TABLE pg_replication_slots) s WHERE slot_name ~ '^mix_' UNION ALL SELECT 'none', 0 ORDER BY 1
SELECT age(xmin), restart_lsn > pg_lsn('0/0'), c.redo_lsn IS NULL FROM pg_replication_slots, pg_control_checkpoint() c WHERE slot_name = 'mix_a'
SELECT 'from pg_replication_slots' /* , pg_stat_replication */, $$'$$ FROM "pg_replication_slots" WHERE slot_name ~ 'mix_a' -- ,
SELECT nope FROM pg_replication_slots, known
SELECT 1 / 0 FROM pg_replication_slots, known

-- What the relay could evaluate, but with another result.
SELECT (SELECT setting FROM pg_settings WHERE name = 'max_worker_processes'), current_setting('max_prepared_transactions'), version() FROM pg_replication_slots WHERE slot_name = 'mix_a'
SELECT upper('é'), 'a' < 'B', greatest('a', 'B') FROM pg_replication_slots WHERE slot_name = 'mix_a'
SELECT pg_last_wal_receive_lsn(), pg_postmaster_start_time() FROM pg_replication_slots WHERE slot_name = 'mix_a'
SELECT set_config('work_mem', '9MB', false) FROM pg_replication_slots WHERE slot_name = 'mix_a'; SHOW work_mem
SET ROLE pg_monitor; SELECT current_user FROM pg_replication_slots WHERE slot_name = 'mix_a'; RESET ROLE

-- The user's own names.
WITH pg_replication_slots AS (SELECT 1 AS mine) SELECT * FROM pg_replication_slots
SELECT pg_stat_replication.owner AS pg_replication_slots FROM known pg_stat_replication
SELECT * FROM mine.pg_replication_slots
SET search_path = mine, pg_catalog; SELECT * FROM pg_replication_slots; RESET search_path

-- Changes.
SELECT xid, to_jsonb(data) FROM pg_logical_slot_peek_changes('mix_a', :end, NULL, 'skip-empty-xacts', '1')
SELECT n, md5(d) FROM pg_logical_slot_peek_binary_changes('mix_a', :end, NULL, VARIADIC ARRAY['include-xids', '0']) WITH ORDINALITY c (l, x, d, n)
SELECT md5(data) FROM pg_logical_slot_peek_changes((SELECT slot_name FROM known), NULL, 1)
WITH k AS (SELECT slot_name FROM known), c AS (SELECT x.data FROM k, pg_logical_slot_peek_changes(k.slot_name, :end, NULL) x) SELECT md5(data) FROM c
SELECT (pg_logical_slot_peek_changes(slot_name, :end, NULL)).data FROM known
SELECT md5(data) FROM pg_logical_slot_peek_changes('mix_none', :end, NULL)
COPY (SELECT data FROM pg_logical_slot_peek_changes('mix_a', :end, NULL)) TO STDOUT (FORMAT csv)
CREATE TEMP TABLE got AS SELECT data FROM pg_logical_slot_peek_changes('mix_a', :end, 1)

-- A get that is never called takes nothing.
SELECT md5(data) FROM pg_logical_slot_get_changes('mix_a', :end, NULL) LIMIT 0
BEGIN; DECLARE unread CURSOR FOR SELECT data FROM pg_logical_slot_get_changes('mix_a', :end, NULL); COMMIT
INSERT INTO got SELECT data FROM pg_logical_slot_get_changes('mix_a', :end, 1) RETURNING data
PREPARE take (name, int) AS SELECT data FROM pg_logical_slot_get_changes($1, :end, $2)
EXECUTE take ('mix_a', 1)
BEGIN
DECLARE a CURSOR FOR SELECT data FROM pg_logical_slot_get_changes('mix_a', :end, NULL)
DECLARE b CURSOR FOR SELECT data FROM pg_logical_slot_peek_changes('mix_b', :end, NULL)
FETCH 2 FROM a
FETCH ALL FROM b
FETCH ALL FROM a
COMMIT
EXECUTE take ('mix_a', NULL); DEALLOCATE take
EXECUTE take ('mix_b', NULL)
DECLARE c CURSOR FOR SELECT slot_name FROM pg_replication_slots WHERE slot_name = 'mix_p'; FETCH c
DECLARE c CURSOR FOR SELECT slot_name FROM pg_replication_slots WHERE slot_name = 'mix_p'; FETCH nope
DECLARE held CURSOR WITH HOLD FOR SELECT slot_name FROM pg_replication_slots WHERE slot_name = 'mix_p'
FETCH held; CLOSE held

-- Functions that act.
SELECT slot_name, lsn IS NULL, 'a' ~ 'a' FROM pg_create_physical_replication_slot(temporary => false, slot_name := 'mix_1')
SELECT pg_create_physical_replication_slot(n) FROM unnest('{mix_1,mix_2,mix_3}'::name[]) n WHERE n NOT IN (SELECT slot_name FROM pg_replication_slots)
WITH c AS (SELECT * FROM pg_copy_logical_replication_slot('mix_b', 'mix_4')) INSERT INTO got SELECT slot_name FROM c RETURNING *
SELECT (pg_replication_slot_advance('mix_4', pg_current_wal_lsn())).slot_name, 'a' ~ 'a'
SELECT count(md5(data)) FROM pg_logical_slot_peek_changes('mix_4', :end, NULL)
PREPARE dropper AS SELECT pg_drop_replication_slot($1)
EXECUTE dropper ('mix_3')
DO $$ BEGIN IF NOT EXISTS (SELECT 1 FROM pg_replication_slots WHERE slot_name = 'mix_5') THEN PERFORM pg_create_logical_replication_slot('mix_5', 'pgoutput'); END IF; END $$
DO $$ BEGIN IF NOT EXISTS (SELECT 1 FROM pg_replication_slots WHERE slot_name = 'mix_5') THEN PERFORM pg_create_logical_replication_slot('mix_5', 'pgoutput'); END IF; END $$
DO $$ DECLARE slot_name text := 'mix_6'; BEGIN PERFORM * FROM pg_create_physical_replication_slot(slot_name); END $$
DO $$ DECLARE r record; BEGIN FOR r IN SELECT * FROM pg_replication_slots WHERE slot_name ~ '^mix_[12]' ORDER BY 1 LOOP RAISE NOTICE 'dropping %', r.slot_name; PERFORM pg_drop_replication_slot(r.slot_name); END LOOP; END $$
SELECT slot_name FROM pg_replication_slots WHERE slot_name LIKE 'mix\_%' ORDER BY 1
SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name ~ '^mix_\d'
SELECT slot_name FROM pg_replication_slots WHERE slot_name LIKE 'mix\_%' ORDER BY 1
DO $$ BEGIN IF count(*) = 1 FROM pg_replication_slots WHERE slot_name = 'mix_p' THEN RAISE NOTICE 'one'; END IF; END $$
SELECT pg_terminate_backend(NULL), pg_cancel_backend(1)

-- Several statements are one transaction.
TRUNCATE got; SELECT slot_name FROM pg_replication_slots WHERE slot_name = 'mix_p'; INSERT INTO got VALUES ('kept')
INSERT INTO got VALUES ('lost'); SELECT pg_drop_replication_slot('mix_none'); INSERT INTO got VALUES ('never')
BEGIN; INSERT INTO got VALUES ('lost'); SELECT 1 / 0 FROM pg_replication_slots, known
SELECT 1 FROM pg_replication_slots, known
ROLLBACK; TABLE got

CREATE TEMP TABLE pg_replication_slots AS SELECT 'temporary' AS slot_name
SELECT slot_name FROM pg_replication_slots
