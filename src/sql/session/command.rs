//! Tells a replication command from SQL on a replication connection, where both arrive as Query.

use bytes::BytesMut;
use walrelay_wire::replication::Command;
use walrelay_wire::{Frame, PgError, PgResult, Request, SqlState, reply};

use super::Session;
use crate::backend::ConnectionKind;
use crate::lexer::first_keyword;

/// What streaming clients ask before they start. A relay answers these itself, or each consumer
/// would need the upstream to be up, and would keep a connection to it.
const STREAMING_FACTS: [&str; 2] = ["data_directory_mode", "wal_segment_size"];

impl Session {
    /// On a replication connection, the sender's command in a message, or `None` if the message is
    /// for [`Session::handle`].
    pub fn replication_command(
        &self,
        frame: &Frame,
        out: &mut BytesMut,
    ) -> PgResult<Option<Command>> {
        if frame.tag != b'Q' || self.skipping {
            return Ok(None);
        }
        let Request::Query(text) = Request::parse(frame)? else {
            return Ok(None);
        };
        // A plugin's options are converted from the client's encoding once the slot is known.
        let (text, mut notices) = (walrelay_values::escape(text), Vec::new());
        let command = replication_command(&text, self.context.backend.client.kind, &mut notices);
        if !matches!(command, Ok(None)) {
            notices.iter().for_each(|notice| reply::report(out, notice));
        }
        command
    }
}

/// The sender's command in a query on a replication connection, or `None` if the query is SQL.
/// Notices for the client are added to `notices`.
fn replication_command(
    text: &str,
    kind: ConnectionKind,
    notices: &mut Vec<PgError>,
) -> PgResult<Option<Command>> {
    let physical = kind == ConnectionKind::Physical;
    match Command::parse(text, notices) {
        None if physical => {
            let message = "cannot execute SQL commands in WAL sender for physical replication";
            Err(PgError::new(SqlState::FEATURE_NOT_SUPPORTED, message))
        }
        command if physical => command.transpose(),
        // SQL's SHOW does all that the replication command does, and in a relay more.
        Some(Ok(Command::Show(name))) if !STREAMING_FACTS.contains(&name.as_str()) => Ok(None),
        Some(Err(_)) if first_keyword(text) == "SHOW" => Ok(None),
        command => command.transpose(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sender_shows_only_what_streaming_clients_ask() {
        let command = |text, kind| replication_command(text, kind, &mut Vec::new());
        for (text, for_sender) in [
            ("IDENTIFY_SYSTEM", true),
            ("SHOW wal_segment_size", true),
            ("SHOW work_mem", false),
            (" SHOW TIME ZONE", false),
            ("SELECT 1", false),
        ] {
            let found = command(text, ConnectionKind::Logical).unwrap();
            assert_eq!(found.is_some(), for_sender, "{text}");
        }
        let physical = |text| command(text, ConnectionKind::Physical);
        assert!(physical("SHOW work_mem").unwrap().is_some());
        assert!(physical("SELECT 1").is_err());
    }
}
