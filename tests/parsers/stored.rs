//! Stored files with any content under a right checksum, so that the parsers behind it are reached.

use walrelay::capture::catalog::Databases;
use walrelay::slots;
use walrelay::storage::archive;
use walrelay::storage::changelog::{self, Definition, Mark};
use walrelay::storage::disk::Dir;
use walrelay::storage::wal;
use walrelay_wire::Lsn;

fn state_file(kind: &str, json: &[u8]) -> Vec<u8> {
    let title = format!("walrelay {kind} 1");
    let crc = crc32c::crc32c(&[title.as_bytes(), json].concat());
    [format!("{title} {crc:08x}\n").as_bytes(), json].concat()
}

/// A change log's frames, from a run of a length byte, a tag and a payload each. An input of even
/// length gives a file of version 2.
fn segment(mut input: &[u8]) -> Vec<u8> {
    let frame = |tagged: &[u8]| {
        [
            &(tagged.len() as u32 - 1).to_le_bytes(),
            &crc32c::crc32c(tagged).to_le_bytes(),
            tagged,
        ]
        .concat()
    };
    let version = 2 - input.len() as u32 % 2;
    let mut file = frame(&[&b"Fwalrelay changes"[..], &version.to_le_bytes()].concat());
    while let [length, rest @ ..] = input
        && let Some((tagged, rest)) = rest.split_at_checked(1 + usize::from(*length))
    {
        file.extend(frame(tagged));
        input = rest;
    }
    file
}

pub fn run(input: &[u8]) {
    Definition::parse(input);
    let temporary = tempfile::tempdir().unwrap();
    let dir = Dir::os(&temporary);
    let write = |name: &str, bytes: &[u8]| std::fs::write(dir.join(name), bytes).unwrap();
    if input.starts_with(b"{") || input.starts_with(b"[") {
        for kind in ["control", "slots", "databases"] {
            write(kind, &state_file(kind, input));
        }
        for kind in ["manifest", "archive-index", "archive"] {
            archive::parse_any(&state_file(kind, input));
        }
        std::fs::create_dir(dir.join("wal")).unwrap();
        let _ = (
            wal::verify(&dir, |_, _| {}),
            slots::stored_slots(&dir),
            Databases::open(&dir),
        );
        return;
    }
    write("slots", input);
    let _ = slots::stored_slots(&dir);
    let file = segment(input);
    write("0000000000000001.log", &file);
    let _ = changelog::verify(
        &dir,
        Mark {
            segment: Lsn(1),
            offset: file.len() as u64,
        },
    );
    let _ = changelog::verify(
        &dir,
        Mark {
            segment: Lsn(2),
            offset: 0,
        },
    );
}
