//! Writes the relay's rows as the JSON that a rewritten statement reads.

use std::collections::BTreeMap;
use std::io::Write;

use bytes::BytesMut;
use walrelay_values::{Encoding, OutputSettings};
use walrelay_wire::PgResult;

use crate::backend::Pid;
use crate::passthrough::names::ACTIVITY;
use crate::sql::context::Context;
use crate::sql::printer::Printer;
use crate::sql::value::Value;
use crate::sql::views;

/// A view's rows, as an array of objects in UTF-8.
pub fn view(name: &str, context: &Context) -> PgResult<Vec<u8>> {
    let view = views::find(name).expect("the rewriter substitutes only the relay's views");
    // Times are written in ISO 8601 and UTC, which the upstream reads alike under any settings.
    let style = OutputSettings::new(context.version(), Encoding::from_name("UTF8")?);
    let mut printer = Printer {
        settings: &context.settings,
        style: &mut Some(Box::new(style)),
    };
    let mut objects = Vec::new();
    for row in (view.rows)(context)? {
        let mut object = BTreeMap::new();
        for (index, (column, ty)) in view.columns_in(context.version()) {
            if let Some(value) = row[index].present() {
                let mut text = BytesMut::new();
                printer.text(value, ty, &mut text)?;
                object.insert(column, String::from_utf8_lossy(&text).into_owned());
            }
        }
        let pid = object.get("pid").and_then(|pid| pid.parse().ok());
        if name != ACTIVITY || pid.is_some_and(|pid| adds_to_activity(Pid(pid), context)) {
            objects.push(object);
        }
    }
    Ok(serde_json::to_vec(&objects).expect("maps of strings are JSON"))
}

/// Whether a connection gets a row beside the upstream's own. An ordinary client that has an
/// upstream connection is listed there already. A sender is always added, because the replication
/// views name it by the relay's pid.
fn adds_to_activity(pid: Pid, context: &Context) -> bool {
    (context.node.backends.get(pid)).is_some_and(|backend| {
        backend.client.kind.is_replication() || backend.upstream_pid.lock().is_none()
    })
}

/// Appends a row of `lsn`, `xid` and `data` as an object. Text stays in the client's encoding.
pub fn change(row: &[Value], binary: bool, encoding: Encoding, json: &mut Vec<u8>) {
    let (lsn, xid, data) = (row[0].lsn(), row[1].int(), row[2].bytes());
    let _ = write!(json, r#"{{"lsn":"{lsn}","xid":"{xid}","data":""#);
    let hex = |byte: u8| [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[digit as usize]);
    if binary {
        json.extend(br"\\x");
        json.extend(data.iter().copied().flat_map(hex));
    } else {
        // PostgreSQL's output of a text ends at a zero byte too.
        for character in encoding.characters(data).take_while(|&c| c != [0]) {
            // In some encodings a character's second byte can look like a backslash.
            match *character {
                [byte @ (b'"' | b'\\')] => json.extend([b'\\', byte]),
                [byte @ ..b' '] => json.extend(br"\u00".iter().copied().chain(hex(byte))),
                _ => json.extend(character),
            }
        }
    }
    json.extend(br#""}"#);
}
