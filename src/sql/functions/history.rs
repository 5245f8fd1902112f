//! walrelay's own functions on logical slots: going back in time, and skipping tables.
//!
//! All take the right `admin`. A user who may read a database from now on must not thereby get to
//! read its past, or to choose what another consumer misses.

use std::time::SystemTime;

use futures::{StreamExt, stream};
use jiff::civil::Time;
use walrelay_wire::{PgError, PgResult, SqlState, Timestamp};

use super::Batches;
use super::logical::{OPTIONS, TEXT_CHANGE, created, options};
use super::slots::CREATED;
use crate::logical::{NewSlot, When};
use crate::settings::find_zone;
use crate::sql::context::Context;
use crate::sql::time;
use crate::sql::value::{Value, row};

functions! {
    "walrelay_rewind_slot"(slot_name: Name, target: Text) -> CREATED = Waits(|c, a| Box::pin(rewind(c, a)));
    "walrelay_create_slot_at"(
        slot_name: Name, plugin: Name, target: Text, temporary: Bool = "false", twophase: Bool = "false"
    ) -> CREATED = Waits(|c, a| Box::pin(create(c, a)));
    "walrelay_skip_table"(slot_name: Name, table_name: Text) -> Void = Waits(|c, a| Box::pin(skip(c, a, true)));
    "walrelay_unskip_table"(slot_name: Name, table_name: Text) -> Void = Waits(|c, a| Box::pin(skip(c, a, false)));
    #[takes_nulls] "walrelay_read_history"(
        since: Text, upto: Text, #[variadic] options: OPTIONS = "{}"
    ) -> TEXT_CHANGE = Rows(|c, a| Box::pin(list(c, a)));
}

/// Reads an LSN, a date and time, a time of day, an age, `oldest` or `now`.
fn parse_when(text: &str, zone: &str, now: Timestamp) -> PgResult<When> {
    let text = text.trim();
    let age = || {
        let span = time::parse_interval(text.strip_suffix("ago").unwrap_or(text)).ok()?;
        // A bare number has no unit, and digits with colons are a time of day.
        let has_unit = text.contains(|c: char| c.is_ascii_alphabetic());
        let micros = i64::try_from(time::total_micros(span)).ok();
        time::checked_timestamp(
            now.0
                .checked_sub(micros.filter(|&us| us >= 0 && has_unit)?)?,
        )
        .ok()
    };
    let latest_at_clock = || {
        let clock: Time = text.parse().ok().filter(|_| text.get(2..3) == Some(":"))?;
        // An offset would be read and ignored.
        text.bytes()
            .all(|byte| b"0123456789:.".contains(&byte))
            .then_some(())?;
        let now = jiff::Timestamp::from_microsecond(now.unix_micros()).ok()?;
        let today = now.to_zoned_datetime(find_zone(zone)?);
        let on = |day: &jiff::ZonedDateTime| Some(day.with().time(clock).build().ok()?.timestamp());
        let at = on(&today)
            .filter(|&at| at <= now)
            .or_else(|| on(&today.yesterday().ok()?))?;
        Some(Timestamp(at.as_microsecond() - Timestamp(0).unix_micros()))
    };
    let date_and_time = || {
        let named = || {
            text.rsplit_once(' ')
                .and_then(|(at, zone)| time::parse_timestamp(at, zone).ok())
        };
        let has_zone = text
            .rsplit_once(' ')
            .is_some_and(|(_, zone)| find_zone(zone).is_some());
        time::parse_timestamp(text, zone)
            .ok()
            .or_else(|| has_zone.then(named)?)
    };
    let when = match text {
        "oldest" => Some(When::Oldest),
        "now" => Some(When::Now),
        _ => (text.parse().ok().map(When::Position)).or_else(|| {
            date_and_time()
                .or_else(latest_at_clock)
                .or_else(age)
                .map(When::Time)
        }),
    };
    when.ok_or_else(|| {
        let message = format!("\"{text}\" is not a position, a time or an age");
        PgError::new(SqlState::INVALID_DATETIME_FORMAT, message).with_hint(
            "Examples are 0/16B3748, \"2026-03-01 14:05:00+01\", 14:05, 15min, oldest and now.",
        )
    })
}

fn when(context: &Context, value: &Value) -> PgResult<When> {
    let (_, zone) = context.settings.show("TimeZone")?;
    parse_when(value.text()?, &zone, SystemTime::now().into())
}

fn require_admin(context: &Context, action: &str) -> PgResult<()> {
    context.identity.require_admin(action)?;
    context.require_slot_rights()
}

async fn rewind(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    require_admin(context, "rewind a slot")?;
    let (name, to) = (args[0].text()?, when(context, &args[1])?);
    let rewind = context.node.logical.rewind(name, to, context.backend.pid);
    let position = context.backend.interruptible(rewind).await?;
    warn_unless_mirrored(context, name);
    Ok(row![name, position].into())
}

fn warn_unless_mirrored(context: &mut Context, name: &str) {
    if let Some(warning) = context.node.slots.unmirrored(name) {
        context.notify(warning);
    }
}

async fn create(context: &mut Context, args: &[Value]) -> PgResult<Value> {
    require_admin(context, "create a slot in the past")?;
    context.identity.require_database(context.database())?;
    context.require_no_writes()?;
    let (name, at) = (args[0].text()?, when(context, &args[2])?);
    let new = NewSlot {
        name: name.to_owned(),
        plugin: args[1].text()?.to_owned(),
        database: context.database().to_owned(),
        temporary: args[3].is_true(),
        two_phase: args[4].is_true(),
        failover: false,
    };
    let create = context.node.logical.create_at(new, at, context.backend.pid);
    let slot = context.backend.interruptible(create).await?;
    Ok(created(context, name, slot))
}

async fn skip(context: &mut Context, args: &[Value], skips: bool) -> PgResult<Value> {
    require_admin(context, "change which tables a slot skips")?;
    let (name, table) = (args[0].text()?, args[1].text()?);
    let Context { node, backend, .. } = &*context;
    match skips {
        true => {
            backend
                .interruptible(node.logical.skip_table(name, table, backend))
                .await?
        }
        false => {
            backend
                .interruptible(node.logical.unskip_table(name, table, backend))
                .await?
        }
    }
    warn_unless_mirrored(context, name);
    Ok(Value::VOID)
}

async fn list(context: &mut Context, args: &[Value]) -> PgResult<Batches> {
    require_admin(context, "read a database's history")?;
    context.identity.require_database(context.database())?;
    let [since, until] = [0, 1].map(|at| args[at].present().map(|value| when(context, value)));
    let range = (
        since.transpose()?.unwrap_or(When::Oldest),
        until.transpose()?,
    );
    let Context {
        node,
        backend,
        settings,
        ..
    } = &*context;
    let listing = node
        .logical
        .list(range, options(&args[2])?, backend, settings);
    let listing = backend.interruptible(listing).await?;
    let batches = stream::try_unfold(listing, |mut listing| async move {
        let batch = listing.next().await?;
        let warnings = std::mem::take(&mut listing.warnings);
        let to_row = |(lsn, xid, data)| row![lsn, xid, Value::Bytes(data)];
        Ok(batch.map(|batch| ((batch.into_iter().map(to_row).collect(), warnings), listing)))
    });
    Ok(batches.boxed())
}

#[cfg(test)]
mod tests {
    use walrelay_wire::Lsn;

    use super::*;

    #[test]
    fn a_point_in_history_has_several_spellings() {
        let at = |text| time::parse_timestamp(text, "UTC").unwrap();
        let parse = |text| parse_when(text, "Asia/Tokyo", at("2026-03-01 12:00:00")).ok();
        assert_eq!(parse("1/A0"), Some(When::Position(Lsn((1 << 32) + 0xA0))));
        assert_eq!(
            [parse("oldest"), parse(" now")],
            [Some(When::Oldest), Some(When::Now)]
        );
        for (text, utc) in [
            ("2026-03-01 11:30:00.25+01", "2026-03-01 10:30:00.25"),
            ("2026-03-01 11:30:00+05:30", "2026-03-01 06:00:00"),
            ("2026-03-01T11:30:00Z", "2026-03-01 11:30:00"),
            ("2026-03-01 11:30 UTC", "2026-03-01 11:30:00"),
            ("2026-03-01 11:30", "2026-03-01 02:30:00"),
            ("2026-03-01", "2026-02-28 15:00:00"),
            ("14:05", "2026-03-01 05:05:00"),
            ("22:05:30", "2026-02-28 13:05:30"),
            ("15min", "2026-03-01 11:45:00"),
            ("1d 2h ago", "2026-02-28 10:00:00"),
        ] {
            assert_eq!(parse(text), Some(When::Time(at(utc))), "{text}");
        }
        for bad in [
            "", "15", "-5min", "25:00", "14:05+02", "1 month", "soon", "1e30d", "0/", "é:é",
        ] {
            assert_eq!(parse(bad), None, "{bad}");
        }
    }
}
