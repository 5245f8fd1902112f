//! Connections, settings, databases, and the views' own columns.

use std::collections::BTreeMap;

use walrelay_wire::{FullXid, Oid};

use super::View;
use crate::backend::{Address, Backend};
use crate::capture::catalog::ADMIN_DATABASE;
use crate::node::WalSource;
use crate::sql::context::Context;
use crate::sql::unsupported;
use crate::sql::value::{Row, Value, row};

/// PostgreSQL's number for UTF-8.
const UTF8: i64 = 6;

/// As in PostgreSQL, a client of a Unix socket has no address and the port -1.
pub(super) fn client_address(backend: &Backend) -> (Option<String>, i64) {
    match backend.client.address {
        address @ Address::Tcp(socket) => (Some(address.host()), socket.port().into()),
        Address::Local => (None, -1),
    }
}

pub static ACTIVITY: View = View {
    name: "pg_stat_activity",
    columns: columns! {
        datid: Oid, datname: Name, pid: Int4, leader_pid: Int4, usesysid: Oid, usename: Name,
        application_name: Text, client_addr: Inet, client_hostname: Text, client_port: Int4,
        backend_start: Timestamp, xact_start: Timestamp, query_start: Timestamp, state_change: Timestamp,
        wait_event_type: Text, wait_event: Text, state: Text,
        backend_xid: Xid, backend_xmin: Xid, query_id: Int8, query: Text, backend_type: Text,
    },
    rows: |context| {
        Ok(context
            .node
            .backends
            .list()
            .iter()
            .map(|backend| activity(context, backend))
            .collect())
    },
};

fn activity(context: &Context, backend: &Backend) -> Row {
    let (client, activity) = (&backend.client, backend.activity.lock().clone());
    let sender = context.node.stats.sender(backend.pid);
    let state = match activity.transaction_start {
        _ if activity.running || sender.is_some() => "active",
        Some(_) if activity.transaction_failed => "idle in transaction (aborted)",
        Some(_) => "idle in transaction",
        None => "idle",
    };
    let may_see = context.identity.rights.admin || client.user == context.identity.role;
    let (query, query_start) = activity.query.unzip();
    let query = if may_see {
        query.as_deref().unwrap_or_default()
    } else {
        "<insufficient privilege>"
    };
    let (address, port) = client_address(backend);
    row![
        client.database_oid,
        client.database.as_deref(),
        backend.pid,
        Value::Null,
        Value::Null,
        client.user.as_str(),
        backend.application_name.lock().clone(),
        address,
        Value::Null,
        port,
        backend.started,
        activity.transaction_start,
        query_start,
        Value::Null,
        Value::Null,
        Value::Null,
        state,
        activity.xid.map(FullXid::xid),
        sender.and_then(|sender| sender.xmin).map(FullXid::xid),
        Value::Null,
        query,
        if client.kind.is_replication() {
            "walsender"
        } else {
            "client backend"
        },
    ]
}

pub static SETTINGS: View = View {
    name: "pg_settings",
    columns: columns! { name: Text, setting: Text, unit: Text, short_desc: Text, context: Text, vartype: Text },
    rows: |context| {
        let all = context.settings.show_all().into_iter();
        Ok(all
            .map(|s| {
                row![
                    s.name,
                    s.setting,
                    s.unit,
                    s.description,
                    s.context,
                    s.vartype
                ]
            })
            .collect())
    },
};

/// Every version gets all the columns that any psql reads for `\l`, so that an older psql works
/// too.
pub static DATABASES: View = View {
    name: "pg_database",
    columns: columns! {
        oid: Oid, datname: Name, encoding: Int4, datistemplate: Bool, datallowconn: Bool,
        datlocprovider: Text, datcollate: Text, datctype: Text,
        datdba: Oid, datlocale: Text, daticulocale: Text, daticurules: Text, datacl: TEXTS,
    },
    rows: |context| {
        let databases = match &context.node.source {
            WalSource::Primary { databases, .. } => {
                let listed = databases.list().into_iter();
                listed.map(|(name, oid)| (name, Some(oid))).collect()
            }
            WalSource::Relay(_) if context.upstream().is_none() => served_databases(context),
            WalSource::Relay(_) => {
                let error = unsupported("pg_database in a statement that runs on a relay");
                return Err(error.with_hint(
                    "Query it in one of the upstream's databases, in a statement of its own.",
                ));
            }
        };
        let describe = |(name, oid)| {
            let mut row = row![oid, name, UTF8, false, true, "c", "C", "C"];
            // There are no owners, locales or grants.
            row.resize(DATABASES.columns.len(), Value::Null);
            row
        };
        Ok(databases.into_iter().map(describe).collect())
    },
};

/// A relay's console, which has no OID, and the upstream's databases that have slots on the relay.
fn served_databases(context: &Context) -> BTreeMap<String, Option<Oid>> {
    let mut databases = BTreeMap::from([(ADMIN_DATABASE.to_owned(), None)]);
    for slot in context.node.slots.list() {
        if let Some(logical) = slot.state.logical()
            && !context.node.logical.is_orphan(&slot.state)
        {
            databases.insert(logical.database_name.clone(), Some(logical.database));
        }
    }
    databases
}

/// What psql's `\d` is answered from.
pub static COLUMNS: View = View {
    name: "walrelay_columns",
    columns: columns! { view_name: Name, ordinal_position: Int4, column_name: Name, data_type: Text },
    rows: |context| {
        let mut rows = Vec::new();
        for view in super::all() {
            for (position, (_, (name, ty))) in (1i64..).zip(view.columns_in(context.version())) {
                rows.push(row![view.name, position, name, ty.to_string()]);
            }
        }
        Ok(rows)
    },
};
