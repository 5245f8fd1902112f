//! Senders, slots and a relay's link to its upstream.

use walrelay_wire::{FullXid, PgResult};

use super::View;
use super::server::client_address;
use crate::slots::{SlotInfo, WalStatus};
use crate::sql::context::Context;
use crate::sql::value::{Row, Value, row};
use crate::stats::SenderSnapshot;

pub static SENDERS: View = View {
    name: "pg_stat_replication",
    columns: columns! {
        pid: Int4, usesysid: Oid, usename: Name, application_name: Text,
        client_addr: Inet, client_hostname: Text, client_port: Int4,
        backend_start: Timestamp, backend_xmin: Xid, state: Text,
        sent_lsn: Lsn, write_lsn: Lsn, flush_lsn: Lsn, replay_lsn: Lsn,
        write_lag: Interval, flush_lag: Interval, replay_lag: Interval,
        sync_priority: Int4, sync_state: Text, reply_time: Timestamp,
    },
    rows: senders,
};

fn senders(context: &Context) -> PgResult<Vec<Row>> {
    let states = context.node.syncrep.states();
    let describe = |sender: SenderSnapshot| {
        let SenderSnapshot {
            backend,
            acknowledged,
            lag,
            ..
        } = &sender;
        let (priority, sync_state) = states.get(&backend.pid).copied().unwrap_or_default();
        let (address, port) = client_address(backend);
        row![
            backend.pid,
            Value::Null,
            backend.client.user.as_str(),
            backend.application_name.lock().clone(),
            address,
            Value::Null,
            port,
            backend.started,
            sender.xmin.map(FullXid::xid),
            sender.state.as_str(),
            sender.sent.valid(),
            acknowledged.write.valid(),
            acknowledged.flush.valid(),
            acknowledged.apply.valid(),
            lag[0],
            lag[1],
            lag[2],
            priority as u64,
            sync_state.as_str(),
            sender.reply_time,
        ]
    };
    Ok(context
        .node
        .stats
        .senders()
        .into_iter()
        .map(describe)
        .collect())
}

pub static SLOTS: View = View {
    name: "pg_replication_slots",
    columns: columns! {
        slot_name: Name, plugin: Name, slot_type: Text, datoid: Oid, database: Name,
        temporary: Bool, active: Bool, active_pid: Int4, xmin: Xid, catalog_xmin: Xid,
        restart_lsn: Lsn, confirmed_flush_lsn: Lsn, wal_status: Text, safe_wal_size: Int8,
        two_phase: Bool, two_phase_at: Lsn in 18..=18, inactive_since: Timestamp in 17..=18,
        conflicting: Bool in 16..=18, invalidation_reason: Text in 17..=18,
        failover: Bool in 17..=18, synced: Bool in 17..=18,
    },
    rows: |context| {
        let slots = visible_slots(context);
        Ok(slots.iter().map(|info| slot(context, info)).collect())
    },
};

/// A dropped database's slots are lost. PostgreSQL drops them, and clients that find their slot
/// missing create it anew. So unless one is in use, only the console lists it.
fn visible_slots(context: &Context) -> Vec<SlotInfo> {
    let mut slots = context.node.slots.list();
    slots.retain_mut(|slot| {
        if !context.node.logical.is_orphan(&slot.state) {
            return true;
        }
        (slot.retention.status, slot.retention.safe_bytes) = (Some(WalStatus::Lost), None);
        slot.owner.is_some() || context.upstream().is_none()
    });
    slots
}

fn slot(context: &Context, slot: &SlotInfo) -> Row {
    let SlotInfo {
        state,
        owner,
        retention,
        ..
    } = slot;
    let (physical, logical) = (state.physical(), state.logical());
    // Debezium remembers the LSN of a change, and gives up if `restart_lsn` is past that.
    let restart_lsn = state.position().map(|position| match logical {
        Some(slot) if context.upstream().is_some() => {
            (context.node.logical.decoder()).restart_point(slot.database, position)
        }
        _ => position,
    });
    row![
        state.name.as_str(),
        logical.map(|slot| slot.plugin.as_str()),
        if logical.is_some() {
            "logical"
        } else {
            "physical"
        },
        logical.map(|slot| slot.database),
        logical.map(|slot| slot.database_name.as_str()),
        state.temporary,
        owner.is_some() || slot.twin_user.is_some(),
        *owner,
        physical.and_then(|slot| slot.xmin).map(FullXid::xid),
        match physical {
            Some(slot) => slot.catalog_xmin.map(FullXid::xid),
            // A logical slot keeps no catalog row from vacuum, so its horizon is the present.
            None => state.position().and(context.node.log.next_xid()),
        },
        restart_lsn,
        logical.and_then(|slot| slot.confirmed),
        retention.status.map(|status| status.as_str()),
        retention.safe_bytes,
        logical.is_some_and(|slot| slot.two_phase),
        logical.and_then(|slot| slot.two_phase_at),
        slot.inactive_since.filter(|_| slot.twin_user.is_none()),
        logical.map(|_| false),
        state
            .invalidated
            .as_ref()
            .map(|invalidation| invalidation.reason.as_str()),
        logical.is_some_and(|slot| slot.failover),
        false,
    ]
}

pub static SLOT_STATISTICS: View = View {
    name: "pg_stat_replication_slots",
    columns: columns! {
        slot_name: Text, spill_txns: Int8, spill_count: Int8, spill_bytes: Int8,
        stream_txns: Int8, stream_count: Int8, stream_bytes: Int8,
        total_txns: Int8, total_bytes: Int8, stats_reset: Timestamp,
    },
    rows: |context| {
        let describe = |slot: SlotInfo| {
            let counts = context.node.stats.slot(&slot.state.name);
            row![
                slot.state.name,
                counts.spill_txns.since_reset(),
                counts.spill_count.since_reset(),
                counts.spill_bytes.since_reset(),
                counts.stream_txns.since_reset(),
                counts.stream_count.since_reset(),
                counts.stream_bytes.since_reset(),
                counts.total_txns.since_reset(),
                counts.total_bytes.since_reset(),
                *counts.reset.lock(),
            ]
        };
        let slots = visible_slots(context).into_iter();
        Ok(slots
            .filter(|slot| slot.state.logical().is_some())
            .map(describe)
            .collect())
    },
};

pub static RECEIVER: View = View {
    name: "pg_stat_wal_receiver",
    columns: columns! {
        pid: Int4, status: Text, receive_start_lsn: Lsn, receive_start_tli: Int4,
        written_lsn: Lsn, flushed_lsn: Lsn, received_tli: Int4,
        last_msg_send_time: Timestamp, last_msg_receipt_time: Timestamp,
        latest_end_lsn: Lsn, latest_end_time: Timestamp,
        slot_name: Text, sender_host: Text, sender_port: Int4, conninfo: Text,
    },
    rows: receiver,
};

/// A relay has its row also while the link is down, so that `status` can say so.
fn receiver(context: &Context) -> PgResult<Vec<Row>> {
    let Some(upstream) = context.node.upstream() else {
        return Ok(Vec::new());
    };
    let (link, flushed) = (upstream.link(), context.node.log.flushed());
    let started = link.start.valid();
    Ok(vec![row![
        Value::Null,
        link.state.as_str(),
        started,
        started.map(|_| i64::from(link.start_timeline.0)),
        link.received.max(flushed.lsn),
        flushed.lsn,
        i64::from(flushed.timeline.0),
        link.last_sent,
        link.last_received,
        link.upstream_end.valid(),
        link.upstream_end_time,
        link.slot_name,
        link.host.as_ref().map(|host| host.name.as_str()),
        link.host.as_ref().map(|host| i64::from(host.port)),
        context
            .identity
            .rights
            .admin
            .then(|| upstream.conninfo().to_string()),
    ]])
}
