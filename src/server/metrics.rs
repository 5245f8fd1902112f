//! Every metric, read from the server's state at each scrape. `docs/metrics.md` lists them.
//!
//! Nothing is kept between scrapes, so the series of a sender or slot end when it does. Every
//! metric is described on every page, also where it has no series.

mod archive;
mod consumers;
mod page;
mod process;
mod twins;

use page::{Page, labels};

use crate::backend::ConnectionKind;
use crate::node::{DiskWait, Node, Status};
use crate::pgclient::LinkState;
use crate::stats::Stats;

/// The text of `/metrics`. Does blocking I/O.
pub fn render(node: &Node) -> String {
    let (mut page, status) = (Page::default(), node.status());
    server(&mut page, node, &status);
    process::render(&mut page, node.started);
    log(&mut page, &node.stats, &status);
    synchronous(&mut page, &node.stats, &status);
    decoder(&mut page, &node.stats, &status);
    upstream(&mut page, &node.stats, &status);
    archive::render(&mut page, node, &status);
    twins::render(&mut page, node, &status);
    consumers::senders(&mut page, &node.stats, &status);
    consumers::slots(&mut page, &status);
    consumers::obstacles(&mut page, node.logical.obstacle_counts());
    page.finish()
}

#[rustfmt::skip]
fn server(page: &mut Page, node: &Node, status: &Status) {
    let info = labels(&[
        ("version", &status.version),
        ("mode", &status.mode),
        ("pg_version", &status.pg_version.to_string()),
        ("system_id", &status.system_id),
    ]);
    page.metric("walrelay_info", "Always 1.").series(&info, 1);
    page.metric("walrelay_ready", "1 while /readyz succeeds.")
        .value(u8::from(status.not_ready.is_none()));

    let backends = node.backends.list();
    let mut open = page.metric("walrelay_connections", "Connections that are logged in.");
    for (kind, name) in [
        (ConnectionKind::Sql, "sql"),
        (ConnectionKind::Physical, "physical"),
        (ConnectionKind::Logical, "logical"),
    ] {
        let count = backends.iter().filter(|backend| backend.client.kind == kind).count();
        open.series(&labels(&[("kind", name)]), count);
    }
    let connections = &node.stats.connections;
    page.metric("walrelay_connections_accepted_total", "Connections accepted.")
        .value(connections.accepted.get());
    page.metric("walrelay_connections_refused_total", "Connections that failed to log in, or met a limit.")
        .value(connections.refused.get());
    page.metric("walrelay_reload_failed", "1 if the last reload met a fault, and left the old settings and rules in force.")
        .value(node.stats.reload_failed.get());

    page.metric("walrelay_disk_size_bytes", "The size of the data directory's file system.")
        .optional(status.disk_size_bytes);
    page.metric("walrelay_disk_available_bytes", "The free space on it.")
        .optional(status.disk_available_bytes);
    page.metric("walrelay_disk_min_free_bytes", "The setting min_free_space.")
        .value(status.min_free_bytes);
    page.metric("walrelay_disk_full", "1 while the log cannot grow for lack of space.")
        .value(node.stats.wal.disk_full.get());
    let mut causes = page.metric("walrelay_disk_wait", "1 for the reason that the log or the decoder waits for room.");
    for (cause, holds) in DiskWait::by_cause(status.disk_wait.as_ref()) {
        causes.series(&labels(&[("cause", cause)]), u8::from(holds));
    }
}

#[rustfmt::skip]
fn log(page: &mut Page, stats: &Stats, status: &Status) {
    let wal = &stats.wal;
    for (name, value, help) in [
        ("walrelay_wal_timeline", status.timeline.into(), "The log's timeline."),
        ("walrelay_wal_flushed_position_bytes", status.flushed_lsn.0.0, "The LSN up to which the log is durable."),
        ("walrelay_wal_retained_bytes", status.wal_bytes, "WAL that is stored."),
        ("walrelay_commits_total", wal.commits.get(), "Commit records that entered the log."),
        ("walrelay_aborts_total", wal.aborts.get(), "Abort records that entered the log."),
        ("walrelay_wal_records_total", wal.records.get(), "Records that entered the log."),
        ("walrelay_wal_bytes_total", wal.bytes.get(), "Bytes that entered the log."),
        ("walrelay_wal_written_bytes_total", wal.written_bytes.get(), "Bytes written to segments."),
        ("walrelay_wal_writer_wakeups_total", wal.writer_wakeups.get(), "Times that the WAL writer was woken."),
        ("walrelay_wal_buffers_full_total", wal.buffers_full.get(), "Times that full wal_buffers held a writer back."),
        ("walrelay_wal_segments_created_total", wal.segments_created.get(), "Segments prepared."),
        ("walrelay_wal_segments_removed_total", wal.segments_removed.get(), "Segments that retention let go."),
        ("walrelay_checkpoints_total", wal.checkpoints.get(), "Checkpoints completed."),
    ] {
        page.metric(name, help).value(value);
    }
    page.seconds("walrelay_wal_write_seconds", "Time in each write to a segment.", &wal.write_time);
    page.seconds("walrelay_wal_fsync_seconds", "Time in each fdatasync of a segment.", &wal.fsync_time);
    page.bytes("walrelay_wal_batch_bytes", "WAL made durable by each flush.", &wal.batch_bytes);
}

#[rustfmt::skip]
fn synchronous(page: &mut Page, stats: &Stats, status: &Status) {
    let sync = status.synchronous.as_ref();
    page.metric("walrelay_sync_quorum_missing", "1 while too few synchronous standbys stream.")
        .value(u8::from(sync.is_some_and(|sync| sync.quorum_missing)));
    page.metric("walrelay_sync_waiting_commits", "Commits that wait for standbys now.")
        .value(sync.map_or(0, |sync| sync.waiting_commits));
    page.metric("walrelay_sync_waker_wakeups_total", "Times that feedback woke the task that releases commits.")
        .value(stats.syncrep.waker_wakeups.get());
    page.seconds("walrelay_sync_wait_seconds", "Time that each commit waited for standbys, the local flush included.", &stats.syncrep.wait_time);
}

#[rustfmt::skip]
fn decoder(page: &mut Page, stats: &Stats, status: &Status) {
    let decoder = &stats.decoder;
    let lag = status.decoded_lsn.map_or(0, |decoded| status.flushed_lsn.0.since(decoded.0));
    for (name, value, help) in [
        ("walrelay_decoded_wal_bytes_total", decoder.decoded_wal_bytes.get(), "WAL that the decoder has read."),
        ("walrelay_decoder_lag_bytes", lag, "Durable WAL that it has yet to read."),
        ("walrelay_decoder_failing", status.decoder_error.is_some().into(), "1 from an error in the decoder until it has caught up again."),
        ("walrelay_decoder_memory_bytes", decoder.memory_bytes.get(), "Memory that open transactions take."),
        ("walrelay_decoder_transactions_total", decoder.transactions.get(), "Transactions written to change logs."),
        ("walrelay_decoder_spilled_transactions_total", decoder.spilled_transactions.get(), "Transactions that spilled to disk."),
        ("walrelay_decoder_spilled_bytes_total", decoder.spilled_bytes.get(), "Bytes that spilled to disk."),
        ("walrelay_changelog_written_bytes_total", decoder.changelog_written_bytes.get(), "Bytes written to change logs after compression, with large transactions and definitions."),
        ("walrelay_output_rendered_bytes_total", decoder.rendered_bytes.get(), "Plugin output that senders rendered."),
        ("walrelay_output_shared_bytes_total", decoder.shared_bytes.get(), "Plugin output that they took from one another."),
        ("walrelay_output_streamed_transactions_total", decoder.streamed_transactions.get(), "Transactions that a reader began to be sent before their end."),
        ("walrelay_output_streamed_bytes_total", decoder.streamed_bytes.get(), "Bytes of changes that were sent that way."),
        ("walrelay_output_large_bytes", decoder.large_output_bytes.get(), "Memory of large plugin output that readers have yet to read."),
        ("walrelay_output_large_waiting", decoder.large_output_waiting.get(), "Readers whose next output is large and not rendered yet."),
    ] {
        page.metric(name, help).value(value);
    }
    let mut retained = page.metric("walrelay_changelog_retained_bytes", "Change log that is stored.");
    for log in &status.changelogs {
        retained.series(&labels(&[("database", &log.database)]), log.bytes);
    }
}

#[rustfmt::skip]
fn upstream(page: &mut Page, stats: &Stats, status: &Status) {
    let (link, counts) = (status.upstream.as_ref(), &stats.upstream);
    let mut states = page.metric("walrelay_upstream_state", "1 for the state that the link is in.");
    if let Some(link) = link {
        for state in LinkState::ALL.map(LinkState::as_str) {
            states.series(&labels(&[("state", state)]), u8::from(link.state == state));
        }
    }
    page.metric("walrelay_upstream_lag_bytes", "WAL that the upstream is known to have and the relay has not received.")
        .optional(link.map(|link| link.lag_bytes));
    page.metric("walrelay_upstream_unacknowledged_bytes", "WAL that the upstream must keep, because the relay has not acknowledged it.")
        .optional(link.map(|link| link.unacknowledged_bytes));
    page.metric("walrelay_upstream_retained_bytes", "All the WAL that the upstream holds for the relay and its archive, as far as is known.")
        .optional(link.map(|link| link.retained_bytes));
    page.metric("walrelay_upstream_silent_seconds", "Time since the upstream's last message.")
        .optional(link.and_then(|link| link.silent_seconds));
    page.metric("walrelay_output_held_back_bytes", "WAL whose logical output waits for synchronized_standby_slots.")
        .optional(link.and_then(|link| link.held_back_bytes));
    let slots = link.and_then(|link| link.logical_slots.as_ref());
    page.metric("walrelay_upstream_logical_slots", "Logical slots on the upstream itself, which hold its WAL.")
        .optional(slots.map(Vec::len));
    page.metric("walrelay_upstream_waiting_clients", "Clients whose command waits for the upstream to return.")
        .optional(link.map(|_| counts.waiting_clients.get()));
    for (name, counter, help) in [
        ("walrelay_upstream_received_bytes_total", &counts.received_bytes, "WAL received."),
        ("walrelay_upstream_status_updates_total", &counts.status_updates, "Acknowledgements and other status updates sent."),
        ("walrelay_upstream_streams_total", &counts.connects, "Streams started."),
        ("walrelay_upstream_failures_total", &counts.failures, "Streams that broke, and attempts that failed."),
        ("walrelay_upstream_timeline_switches_total", &counts.timeline_switches, "Timeline switches followed."),
        ("walrelay_upstream_barred_logins_total", &counts.barred_logins, "Logins refused because the upstream no longer takes the role or its password."),
        ("walrelay_upstream_unchecked_logins_total", &counts.unchecked_logins, "Logins judged by the upstream's last answer, because it gave no new one."),
        ("walrelay_upstream_deferred_logins_total", &counts.deferred_logins, "Logins refused by upstream_required_for_login."),
        ("walrelay_upstream_rewritten_statements_total", &counts.rewritten_statements, "Statements that ran upstream with the relay's rows or functions."),
        ("walrelay_upstream_substituted_bytes_total", &counts.substituted_bytes, "The rows sent upstream for those statements."),
        ("walrelay_upstream_filter_queries_total", &counts.filter_queries, "Queries that evaluated a row filter upstream."),
        ("walrelay_upstream_filter_rows_total", &counts.filter_rows, "The rows that those queries answered for."),
        ("walrelay_upstream_wait_timeouts_total", &counts.wait_timeouts, "Commands that failed after waiting for upstream_wait_timeout."),
    ] {
        page.metric(name, help).optional(link.map(|_| counter.get()));
    }
}
