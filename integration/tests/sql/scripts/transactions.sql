-- One query a line, in order, on one connection. Each must give what PostgreSQL gives.

commit
rollback
savepoint a
release a
rollback to a
commit and chain
begin
begin
select 1 / 0
select 1
show timezone
set timezone = 'UTC'
savepoint a
commit
start transaction isolation level repeatable read, read only
show transaction isolation level
show transaction_read_only
commit and chain
show transaction_isolation
end work
show transaction_isolation
begin transaction read write not deferrable; abort
begin; savepoint a; set application_name = one; savepoint b; set application_name = two; savepoint a
release a; rollback to b; show application_name
select nope
release b
rollback to nope
rollback to savepoint a; show application_name
rollback to b
rollback to a; release savepoint a; set application_name = three; commit
select 1; select 1 / 0; select 2
set application_name = lost; select 1 / 0
set application_name = kept; commit; set application_name = lost; select 1 / 0
set application_name = lost; selec
select 1; savepoint a
select 1; begin; select 2
rollback; select 3

-- Settings
set local application_name = 'for nothing'
set transaction read only
begin; set local application_name = brief; show application_name
commit; show application_name
reset application_name
set session synchronous_commit to off; show synchronous_commit; set synchronous_commit to default; show SYNCHRONOUS_COMMIT
set time zone 'Europe/Oslo'; show time zone; set time zone default
set timezone = 'Nowhere/Land'
set datestyle = postgresql, european; show datestyle; set datestyle = ymd; show datestyle; reset datestyle
set datestyle = sql, dmy; show datestyle; reset datestyle
set search_path = a, "B c", '$user'; show search_path
set search_path = ''; show search_path
select pg_catalog.set_config('search_path', '', false)
select set_config('application_name', 'local', true), current_setting('application_name')
select current_setting('no.such', true), set_config('my.value', 'x', false); show my.value
set extra_float_digits = -3; select 1 / 3::float8; set extra_float_digits = +3
set application_name = a, b
set synchronous_commit = maybe
set nope = 1
show nope
set wal_writer_delay = 1
set session characteristics as transaction read only; show default_transaction_read_only; reset all
set client_min_messages = error; commit; reset client_min_messages
show data_directory_mode; show wal_segment_size; show wal_level
begin; discard all
rollback
discard all
deallocate all
deallocate nope
