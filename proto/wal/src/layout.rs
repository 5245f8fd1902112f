//! The properties that never change in one log (version, system identifier, segment size), and the
//! names of its segment files.

use walrelay_wire::{Lsn, PgVersion, TimelineId};

pub const PAGE_SIZE: u64 = 8192;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub version: PgVersion,
    pub system_id: u64,
    pub segment_size: SegmentSize,
}

/// A power of two from 1 MiB to 1 GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentSize(u64);

impl SegmentSize {
    pub const MIN: SegmentSize = SegmentSize(1 << 20);
    pub const DEFAULT: SegmentSize = SegmentSize(16 << 20);

    pub fn new(bytes: u64) -> Option<SegmentSize> {
        let valid = bytes.is_power_of_two() && (1 << 20..=1 << 30).contains(&bytes);
        valid.then_some(SegmentSize(bytes))
    }

    #[inline]
    pub fn bytes(self) -> u64 {
        self.0
    }

    /// Where `lsn` lies in its segment.
    #[inline]
    pub fn offset(self, lsn: Lsn) -> u64 {
        lsn.0 & (self.0 - 1)
    }

    /// The first position of the segment that holds `lsn`.
    #[inline]
    pub fn start(self, lsn: Lsn) -> Lsn {
        Lsn(lsn.0 - self.offset(lsn))
    }

    /// The first position after the segment that holds `lsn`.
    #[inline]
    pub fn end(self, lsn: Lsn) -> Lsn {
        self.start(lsn) + self.0
    }

    /// The name of the segment that holds `lsn`.
    pub fn file_name(self, timeline: TimelineId, lsn: Lsn) -> String {
        let (high, low) = (lsn.0 >> 32, (lsn.0 & 0xFFFF_FFFF) / self.0);
        format!("{:08X}{high:08X}{low:08X}", timeline.0)
    }

    /// The timeline and first position of the segment with this name, if it is one.
    pub fn parse_file_name(self, name: &str) -> Option<(TimelineId, Lsn)> {
        if name.len() != 24 || !name.bytes().all(|b| matches!(b, b'0'..=b'9' | b'A'..=b'F')) {
            return None;
        }
        let field = |at: usize| u32::from_str_radix(&name[at..at + 8], 16).ok();
        let low = u32::try_from(u64::from(field(16)?) * self.0).ok()?;
        let lsn = u64::from(field(8)?) << 32 | u64::from(low);
        Some((TimelineId(field(0)?), Lsn(lsn)))
    }
}

impl TryFrom<u64> for SegmentSize {
    type Error = String;

    fn try_from(bytes: u64) -> Result<SegmentSize, String> {
        SegmentSize::new(bytes).ok_or_else(|| {
            format!("a WAL segment size must be a power of two from 1MB to 1GB, not {bytes} bytes")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_depend_on_the_segment_size() {
        let (timeline, lsn) = (TimelineId(2), Lsn(0x16_B374_D848));
        let names = [
            (SegmentSize::DEFAULT, "0000000200000016000000B3"),
            (SegmentSize::MIN, "000000020000001600000B37"),
        ];
        for (size, name) in names {
            assert_eq!(size.file_name(timeline, lsn), name);
            assert_eq!(
                size.parse_file_name(name),
                Some((timeline, size.start(lsn)))
            );
        }
        for other in [names[1].1, "00000002.history", "0000000200000016000000b3"] {
            assert_eq!(SegmentSize::DEFAULT.parse_file_name(other), None);
        }
    }
}
