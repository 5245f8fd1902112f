//! The forms that SQL has words for. `{n}` stands for an argument, and `{nw}` for the bare word that
//! a constant argument holds.

/// By `SQLValueFunctionOp`. A precision follows where the node has one.
#[rustfmt::skip]
pub(super) const VALUE_FUNCTIONS: [&str; 15] = [
    "CURRENT_DATE", "CURRENT_TIME", "CURRENT_TIME", "CURRENT_TIMESTAMP", "CURRENT_TIMESTAMP",
    "LOCALTIME", "LOCALTIME", "LOCALTIMESTAMP", "LOCALTIMESTAMP",
    "CURRENT_ROLE", "CURRENT_USER", "USER", "SESSION_USER", "CURRENT_CATALOG", "CURRENT_SCHEMA",
];

/// By `BoolTestType`.
#[rustfmt::skip]
pub(super) const TRUTH_TESTS: [&str; 6] =
    ["TRUE", "NOT TRUE", "FALSE", "NOT FALSE", "UNKNOWN", "NOT UNKNOWN"];

/// The form of a built-in function that was called by SQL's syntax, unless it prints as a call.
pub(super) fn of_function(oid: u32, name: &[u8], arguments: usize) -> Option<&'static str> {
    const SUBSTRING_BY_REGEX: u32 = 2073;
    const SUBSTRING_SIMILAR: u32 = 2074;
    Some(match (name, arguments) {
        _ if oid == SUBSTRING_BY_REGEX => return None,
        _ if oid == SUBSTRING_SIMILAR => "SUBSTRING({0} SIMILAR {1} ESCAPE {2})",
        (b"substring", 2) => "SUBSTRING({0} FROM {1})",
        (b"substring", 3) => "SUBSTRING({0} FROM {1} FOR {2})",
        (b"timezone", 1) => "({0} AT LOCAL)",
        (b"timezone", 2) => "({1} AT TIME ZONE {0})",
        (b"extract", 2) => "EXTRACT({0w} FROM {1})",
        (b"overlaps", 4) => "(({0}, {1}) OVERLAPS ({2}, {3}))",
        (b"overlay", 3) => "OVERLAY({0} PLACING {1} FROM {2})",
        (b"overlay", 4) => "OVERLAY({0} PLACING {1} FROM {2} FOR {3})",
        (b"position", 2) => "POSITION(({1}) IN ({0}))",
        (b"btrim", 1) => "TRIM(BOTH FROM {0})",
        (b"btrim", 2) => "TRIM(BOTH {1} FROM {0})",
        (b"ltrim", 1) => "TRIM(LEADING FROM {0})",
        (b"ltrim", 2) => "TRIM(LEADING {1} FROM {0})",
        (b"rtrim", 1) => "TRIM(TRAILING FROM {0})",
        (b"rtrim", 2) => "TRIM(TRAILING {1} FROM {0})",
        (b"normalize", 1) => "NORMALIZE({0})",
        (b"normalize", 2) => "NORMALIZE({0}, {1w})",
        (b"is_normalized", 1) => "({0} IS NORMALIZED)",
        (b"is_normalized", 2) => "({0} IS {1w} NORMALIZED)",
        (b"pg_collation_for", 1) => "COLLATION FOR ({0})",
        (b"system_user", 0) => "SYSTEM_USER",
        (b"xmlexists", 2) => "XMLEXISTS(({0}) PASSING ({1}))",
        _ => return None,
    })
}
