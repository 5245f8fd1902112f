//! The views and functions whose answers are the relay's, and not its upstream's.

/// The views whose rows come from the relay alone.
pub const VIEWS: [&str; 4] = [
    "pg_replication_slots",
    "pg_stat_replication",
    "pg_stat_replication_slots",
    "pg_stat_wal_receiver",
];
/// The view to whose upstream rows the relay adds its own connections.
pub const ACTIVITY: &str = "pg_stat_activity";

#[derive(Debug, PartialEq)]
pub struct Function {
    pub name: &'static str,
    /// The name and type of each parameter. Further arguments are text.
    pub parameters: &'static [(&'static str, &'static str)],
    pub kind: FunctionKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FunctionKind {
    /// Returns a slot's changes, whose column `data` has this type.
    Reads { data: &'static str, consumes: bool },
    /// Acts on the slot that the parameter `slot` names, and returns its name and the column `lsn`.
    Acts {
        slot: &'static str,
        lsn: &'static str,
    },
    /// Acts, and returns nothing.
    Void,
    /// Signals a connection, which may be the relay's or the upstream's.
    Signals,
    /// Takes no arguments and returns text.
    Reports,
}

impl Function {
    const fn new(
        name: &'static str,
        parameters: &'static [(&'static str, &'static str)],
        kind: FunctionKind,
    ) -> Function {
        Function {
            name,
            parameters,
            kind,
        }
    }

    const fn reads(name: &'static str, data: &'static str, consumes: bool) -> Function {
        let parameters = &[
            ("slot_name", "name"),
            ("upto_lsn", "pg_lsn"),
            ("upto_nchanges", "int4"),
        ];
        Function::new(name, parameters, FunctionKind::Reads { data, consumes })
    }

    /// Whether a call changes nothing.
    pub fn is_harmless(&self) -> bool {
        matches!(
            self.kind,
            FunctionKind::Reports
                | FunctionKind::Reads {
                    consumes: false,
                    ..
                }
        )
    }
}

const CREATES: FunctionKind = FunctionKind::Acts {
    slot: "slot_name",
    lsn: "lsn",
};
const COPIES: FunctionKind = FunctionKind::Acts {
    slot: "dst_slot_name",
    lsn: "lsn",
};

#[rustfmt::skip]
pub static FUNCTIONS: [Function; 19] = [
    Function::reads("pg_logical_slot_get_changes", "text", true),
    Function::reads("pg_logical_slot_peek_changes", "text", false),
    Function::reads("pg_logical_slot_get_binary_changes", "bytea", true),
    Function::reads("pg_logical_slot_peek_binary_changes", "bytea", false),
    Function::new("pg_create_logical_replication_slot",
        &[("slot_name", "name"), ("plugin", "name"), ("temporary", "bool"), ("twophase", "bool"), ("failover", "bool")],
        CREATES),
    Function::new("pg_create_physical_replication_slot",
        &[("slot_name", "name"), ("immediately_reserve", "bool"), ("temporary", "bool")], CREATES),
    Function::new("pg_copy_logical_replication_slot",
        &[("src_slot_name", "name"), ("dst_slot_name", "name"), ("temporary", "bool"), ("plugin", "name")], COPIES),
    Function::new("pg_copy_physical_replication_slot",
        &[("src_slot_name", "name"), ("dst_slot_name", "name"), ("temporary", "bool")], COPIES),
    Function::new("pg_replication_slot_advance", &[("slot_name", "name"), ("upto_lsn", "pg_lsn")],
        FunctionKind::Acts { slot: "slot_name", lsn: "end_lsn" }),
    Function::new("pg_drop_replication_slot", &[("slot_name", "name")], FunctionKind::Void),
    Function::new("pg_stat_reset_replication_slot", &[("target", "text")], FunctionKind::Void),
    Function::new("pg_cancel_backend", &[("pid", "int4")], FunctionKind::Signals),
    Function::new("pg_terminate_backend", &[("pid", "int4"), ("timeout", "int8")], FunctionKind::Signals),
    Function::new("walrelay_rewind_slot", &[("slot_name", "name"), ("target", "text")], CREATES),
    Function::new("walrelay_create_slot_at",
        &[("slot_name", "name"), ("plugin", "name"), ("target", "text"), ("temporary", "bool"), ("twophase", "bool")],
        CREATES),
    Function::new("walrelay_skip_table", &[("slot_name", "name"), ("table_name", "text")], FunctionKind::Void),
    Function::new("walrelay_unskip_table", &[("slot_name", "name"), ("table_name", "text")], FunctionKind::Void),
    Function::new("walrelay_read_history", &[("since", "text"), ("upto", "text")],
        FunctionKind::Reads { data: "text", consumes: false }),
    Function::new("walrelay_status", &[], FunctionKind::Reports),
];

pub fn function(name: &str) -> Option<&'static Function> {
    FUNCTIONS.iter().find(|function| function.name == name)
}

pub fn view(name: &str) -> Option<&'static str> {
    VIEWS
        .into_iter()
        .chain([ACTIVITY])
        .find(|&view| view == name)
}

/// The functions that must never run upstream. A signal may, since its target may be there.
pub fn relay_functions() -> impl Iterator<Item = &'static str> {
    let own = FUNCTIONS.iter().filter(|f| f.kind != FunctionKind::Signals);
    own.map(|function| function.name)
}

/// A view or function of the relay's alone whose name is somewhere in `text`.
pub fn mentioned_in(text: &str) -> Option<&'static str> {
    let text = text.to_ascii_lowercase();
    relay_functions()
        .chain(VIEWS)
        .find(|name| text.contains(name))
}
