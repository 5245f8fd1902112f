//! `inet` and `cidr`.

use crate::put::HEX;
use crate::{Base, Fault, Put, Written};
use walrelay_wire::Reader;

const IPV4: u8 = 2;
const IPV6: u8 = 3;

/// The family, the length of the netmask and the address.
fn parse(mut reader: Reader<'_>) -> Result<(u8, u8, &[u8]), Fault> {
    match reader.array()? {
        [IPV4, bits] => Ok((IPV4, bits, reader.take(4)?)),
        [IPV6, bits] => Ok((IPV6, bits, reader.take(16)?)),
        _ => Err(Fault::Malformed),
    }
}

pub(crate) fn text(base: Base, reader: Reader<'_>, out: &mut Vec<u8>) -> Written {
    let (family, bits, address) = parse(reader)?;
    if family == IPV4 {
        put_ipv4(address, out);
    } else {
        put_ipv6(address, out);
    }
    if base == Base::Cidr || usize::from(bits) != 8 * address.len() {
        out.push(b'/');
        out.put_decimal(bits);
    }
    Ok(())
}

pub(crate) fn binary(base: Base, reader: Reader<'_>, out: &mut Vec<u8>) -> Written {
    let (family, bits, address) = parse(reader)?;
    out.put([
        family,
        bits,
        (base == Base::Cidr).into(),
        address.len() as u8,
    ]);
    out.put(address);
    Ok(())
}

fn put_ipv4(address: &[u8], out: &mut Vec<u8>) {
    for &byte in address {
        out.put_decimal(byte);
        out.push(b'.');
    }
    out.pop();
}

fn put_ipv6(address: &[u8], out: &mut Vec<u8>) {
    let words: [u16; 8] =
        std::array::from_fn(|at| u16::from_be_bytes([address[2 * at], address[2 * at + 1]]));
    // The first of the longest runs of zeros is left out.
    let zeros_from = |start: usize| words[start..].iter().take_while(|&&word| word == 0).count();
    let start = (0..8)
        .rev()
        .max_by_key(|&start| zeros_from(start))
        .unwrap_or(0);
    match (start, zeros_from(start)) {
        (_, 0 | 1) => put_words(&words, out),
        (0, zeros) if zeros == 6 || (zeros == 5 && words[5] == 0xFFFF) => {
            out.put(if zeros == 6 { "::" } else { "::ffff:" });
            put_ipv4(&address[12..], out);
        }
        (_, zeros) => {
            put_words(&words[..start], out);
            out.put("::");
            put_words(&words[start + zeros..], out);
        }
    }
}

fn put_words(words: &[u16], out: &mut Vec<u8>) {
    for (index, word) in words.iter().enumerate() {
        out.put(if index > 0 { ":" } else { "" });
        let places = (0..=word.checked_ilog(16).unwrap_or(0)).rev();
        out.extend(places.map(|place| HEX[usize::from(word >> (4 * place) & 15)]));
    }
}
