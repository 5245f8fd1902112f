-- One query a line, in order, on one connection. Each must give what PostgreSQL gives.

create database "Short lived"
create database "Short lived"
select datname from pg_database where datname like 'Short%'
begin; drop database "Short lived"
rollback
select 1; create database never
drop database "Short lived"
drop database "Short lived"
drop database if exists "Short lived" with (force)
drop database administration
alter system set nope = 1
alter system set wal_writer_delay = 'soon'
checkpoint
select pg_cancel_backend(1), pg_terminate_backend(1)
select pg_stat_reset_shared('nope')
select state, query, backend_type, datname, usename, client_addr, xact_start = now() from pg_stat_activity where pid = pg_backend_pid()
select pg_create_restore_point(repeat('a', 64))
select pg_create_restore_point('a') < pg_switch_wal()

-- Slots
select * from pg_create_physical_replication_slot('adm_lazy')
select pg_create_physical_replication_slot('adm_lazy')
select pg_create_physical_replication_slot('Bad')
select pg_create_physical_replication_slot(null)
select slot_name, lsn is null from pg_create_physical_replication_slot(temporary => true, slot_name := 'adm_temp', immediately_reserve => true)
select slot_name from pg_create_logical_replication_slot('adm_logical', 'test_decoding', twophase => true)
select slot_name from pg_copy_logical_replication_slot('adm_logical', 'adm_copy', false, 'pgoutput')
select pg_copy_physical_replication_slot('adm_temp', 'adm_kept', false)
select slot_name, plugin, slot_type, database, temporary, active, active_pid = pg_backend_pid(), restart_lsn is null, confirmed_flush_lsn is null, wal_status, safe_wal_size, two_phase, conflicting, failover from pg_replication_slots where slot_name like 'adm%' order by 1
select slot_name, total_txns, stats_reset from pg_stat_replication_slots where slot_name like 'adm%' order by 1
select pg_replication_slot_advance('adm_lazy', '1/0')
select count(*) from pg_replication_slots where slot_name = 'adm_temp'
select pg_replication_slot_advance('adm_kept', '0/0')
select slot_name, end_lsn <= pg_current_wal_lsn() from pg_replication_slot_advance('adm_kept', 'FF/0')
select pg_copy_physical_replication_slot('adm_lazy', 'adm_no')
select pg_logical_slot_get_changes('adm_kept', null, null)
select pg_logical_slot_get_changes(null, null, null)
select pg_logical_slot_get_changes('adm_logical', null, null, 'odd')
select pg_logical_slot_get_changes('adm_logical', null, null, 'a', null)
select pg_stat_reset_replication_slot('adm_nope')
select pg_stat_reset_replication_slot('adm_logical')
select pg_drop_replication_slot('adm_nope')
select pg_logical_emit_message(true, 'a', 'b') is null; select pg_create_logical_replication_slot('adm_no', 'pgoutput')

-- Messages
select pg_logical_emit_message(null, 'a', 'b')
select pg_logical_emit_message(true, 'a', null::text) from generate_series(1, 2)
select pg_logical_emit_message(true, 'a')
select pg_logical_emit_message(true, 'text', 'é') > '0/0', pg_logical_emit_message(true, 'bytes', '\x41'::bytea) > '0/0'
begin; select count(pg_logical_emit_message(true, 'p', 'kept ' || g)) from generate_series(1, 2) g; savepoint a
select pg_logical_emit_message(true, 'p', 'undone') is null, pg_logical_emit_message(false, 'p', 'at once', flush => true) is null; rollback to a
savepoint b; savepoint c; select pg_logical_emit_message(true, 'p', 'nested') is null; release b
savepoint d; select pg_logical_emit_message(true, 'p', 'failed') is null, 1 / (random() * 0)::int
rollback to d; commit
begin; select pg_logical_emit_message(true, 'p', 'rolled back') is null; rollback
select pg_logical_emit_message(true, 'p', 'implicit, failed') is null; select 1 / 0
select data from pg_logical_slot_peek_changes('adm_logical', null, 1, 'include-xids', '0')
select data from pg_logical_slot_peek_binary_changes('adm_logical', null, 1, variadic array['include-xids', '0'])
select (pg_logical_slot_get_changes('adm_logical', null, null, 'include-xids', '0', 'skip-empty-xacts', '1')).data
select pg_logical_emit_message(true, 'p', 'left out') is null
select left(data, 5) from pg_logical_slot_get_changes('adm_logical', null, null, 'skip-empty-xacts', '1') limit 1
select count(*) from pg_logical_slot_get_changes('adm_logical', null, null, 'skip-empty-xacts', '1')
select count(pg_drop_replication_slot(slot_name)) from pg_replication_slots where slot_name like 'adm%'
