//! A server's status as text for a person: what is wrong, then how things stand.

mod layout;
mod problems;
mod summary;
mod tables;

pub use self::layout::Width;
use crate::node::{SlotStatus, Status};

pub fn status(status: &Status, width: Width) -> String {
    let problems = match problems::problems(status) {
        none if none.is_empty() => "Nothing is wrong.\n".to_owned(),
        found => width.lines(found),
    };
    let summary = width.lines(summary::summary(status));
    let senders = tables::senders(&status.senders, width);
    let notes = status.slots.iter().flat_map(tables::remarks);
    let notes: String = notes.map(|note| width.note(&note)).collect();
    let slots = tables::slots(&status.slots, width) + &notes;
    [problems, summary, senders, slots].join("\n")
}

/// Every slot, with all that there is to say of it.
pub fn slots(slots: &[SlotStatus]) -> String {
    let notes = slots.iter().flat_map(|slot| {
        let troubles = [tables::trouble(slot), tables::lack_of_twin(slot)];
        troubles.into_iter().flatten().chain(tables::remarks(slot))
    });
    let notes: String = notes.map(|note| Width::Wide.note(&note)).collect();
    tables::slots(slots, Width::Wide) + &notes
}

/// In PostgreSQL's units, which are powers of 1,024.
pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let (value, unit) = (
        bytes as f64 / 1024f64.powi(power as i32),
        ["B", "kB", "MB", "GB", "TB"][power as usize],
    );
    let decimals = usize::from(power > 0 && value < 100.0);
    format!("{value:.decimals$} {unit}")
}

fn time(seconds: f64) -> String {
    match seconds {
        ..0.01 => format!("{:.1} ms", seconds * 1000.0),
        0.01..1.0 => format!("{:.0} ms", seconds * 1000.0),
        1.0..120.0 => format!("{seconds:.1} s"),
        120.0..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_are_short() {
        let sizes = [0, 1023, 1536, 300 << 20, 2048 << 40].map(size);
        assert_eq!(sizes, ["0 B", "1023 B", "1.5 kB", "300 MB", "2048 TB"]);
        let times = [0.0004, 0.25, 61.0, 600.0, 9000.0].map(time);
        assert_eq!(times, ["0.4 ms", "250 ms", "61.0 s", "10 min", "2.5 h"]);
    }
}
