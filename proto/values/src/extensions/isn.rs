//! contrib's `isn`: article, book, music and serial numbers. All are stored as the 13 digits of an
//! EAN, doubled, plus one if the number was entered with a wrong check digit.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use super::Extension;
use crate::{Fault, OutputSettings, Put, Written};
use walrelay_wire::Reader;

pub(super) const TYPES: &[Extension] = &[
    Extension::new("Ean13", "isn", "ean13_out", long_text),
    Extension::new("Isn", "isn", "isn_out", short_text),
];

/// The ranges of three-digit prefixes that PostgreSQL knows to be assigned. Only these get a hyphen.
#[rustfmt::skip]
const PREFIXES: &[(u64, u64)] = &[
    (0, 139), (200, 380), (383, 383), (385, 385), (387, 387), (400, 440), (450, 471),
    (474, 482), (484, 487), (489, 509), (520, 520), (528, 531), (535, 535), (539, 549),
    (560, 560), (569, 579), (590, 590), (594, 594), (599, 601), (603, 603), (608, 609),
    (611, 611), (613, 613), (616, 616), (618, 619), (621, 622), (624, 629), (640, 649),
    (690, 695), (700, 709), (729, 746), (750, 750), (754, 755), (759, 770), (773, 773),
    (775, 775), (777, 777), (779, 780), (784, 784), (786, 786), (789, 790), (800, 850),
    (858, 860), (865, 865), (867, 867), (869, 880), (884, 885), (888, 888), (890, 890),
    (893, 893), (899, 919), (930, 950), (955, 955), (958, 958), (977, 982), (990, 999),
];

/// The publishers of a group of books or music whose own numbers are equally long.
struct Publishers {
    /// Of the 12 digits before the check digit.
    numbers: RangeInclusive<u64>,
    /// How many digits come before the hyphen that ends the group, and the publisher.
    hyphens: [usize; 2],
}

/// In order. A line of the file has a prefix with a group, and the ranges of that group's
/// publishers. They are those of 2010, which PostgreSQL goes by.
static PUBLISHERS: LazyLock<Vec<Publishers>> = LazyLock::new(|| {
    let mut all = Vec::new();
    for line in include_str!("isn_ranges.txt").lines() {
        let mut words = line.split(' ');
        let group = words.next().unwrap_or_default().replace('-', "");
        let number = |digits: String| digits.parse().expect("the file has digits");
        for (first, last) in words.filter_map(|range| range.split_once('-')) {
            let rest = 12 - group.len();
            all.push(Publishers {
                numbers: number(format!("{group}{first:0<rest$}"))
                    ..=number(format!("{group}{last:9<rest$}")),
                hyphens: [group.len(), group.len() + first.len()],
            });
        }
    }
    all
});

struct Number {
    digits: [u8; 13],
    /// How many digits come before each hyphen. Zero stands for none.
    hyphens: [usize; 4],
    /// What follows a number whose check digit was corrected.
    mark: &'static str,
}

impl Number {
    fn read(stored: &[u8]) -> Result<Number, Fault> {
        let stored = Reader::new(stored).u64()?;
        let ean = stored >> 1;
        let (number, prefix) = (ean / 10, ean / 10u64.pow(10));
        if prefix > 999 {
            return Err(Fault::Malformed);
        }
        let is_assigned = (PREFIXES.iter()).any(|&(first, last)| (first..=last).contains(&prefix));
        let next = PUBLISHERS.partition_point(|range| *range.numbers.end() < number);
        let [group, publisher] = match PUBLISHERS.get(next) {
            Some(range) if range.numbers.contains(&number) => range.hyphens,
            _ if prefix == 977 => [7, 10],
            _ => [0, 0],
        };
        Ok(Number {
            digits: std::array::from_fn(|at| b'0' + (ean / 10u64.pow(12 - at as u32) % 10) as u8),
            hyphens: [if is_assigned { 3 } else { 0 }, group, publisher, 12],
            mark: if stored & 1 == 0 { "" } else { "!" },
        })
    }

    /// Appends some of the digits, each with the hyphen that follows it.
    fn put(&self, places: RangeInclusive<usize>, out: &mut Vec<u8>) {
        for place in places {
            out.push(self.digits[place]);
            out.extend(self.hyphens.contains(&(place + 1)).then_some(b'-'));
        }
    }
}

/// The check digit of the short forms, which counts to 11.
fn check_digit(digits: &[u8]) -> u8 {
    let weighted = digits.iter().rev().zip(2..);
    let sum: usize = weighted
        .map(|(digit, weight)| usize::from(digit - b'0') * weight)
        .sum();
    b"0X987654321"[sum % 11]
}

fn long_text(stored: &[u8], _: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let number = Number::read(stored)?;
    number.put(0..=12, out);
    out.put(number.mark);
    Ok(())
}

/// The form that a number had before it became part of the EAN, if it had one.
fn short_text(stored: &[u8], settings: &OutputSettings, out: &mut Vec<u8>) -> Written {
    let number = Number::read(stored)?;
    match &number.digits {
        [b'0', upc @ ..] => out.put(upc),
        [b'9', b'7', b'7', issn @ .., _, _, _] => {
            number.put(3..=8, out);
            out.put([issn[6], check_digit(issn)]);
        }
        [b'9', b'7', b'8', isbn @ .., _] => {
            number.put(3..=11, out);
            out.push(check_digit(isbn));
            out.put(number.mark);
        }
        [b'9', b'7', b'9', b'0', ..] => {
            out.put("M-");
            number.put(4..=12, out);
            out.put(number.mark);
        }
        _ => long_text(stored, settings, out)?,
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn publishers_are_in_search_order() {
        assert!(PUBLISHERS.is_sorted_by(|a, b| a.numbers.end() < b.numbers.start()));
    }
}
