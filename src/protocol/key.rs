//! The hash that identifies a work.

use std::fmt;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

/// The SHA-256 that identifies a work. It displays as lower-case hex.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) [u8; 32]);

impl Key {
    pub(crate) const MIN: Key = Key([0; 32]);
    pub(crate) const MAX: Key = Key([u8::MAX; 32]);

    /// Each part carries its length, so that `("a", "bc")` and `("ab", "c")` differ.
    pub(crate) fn of(worker: &str, processor: &str, url: &str) -> Key {
        let mut hash = Sha256::new();
        for part in [worker, processor, url] {
            hash.update((part.len() as u32).to_be_bytes());
            hash.update(part);
        }
        Key(hash.finalize().into())
    }

    // Neither way branches on a digit: a key's are random, and every answer has one.
    pub(super) fn hex(&self) -> [u8; 64] {
        let digit = |nibble: u8| nibble + if nibble < 10 { b'0' } else { b'a' - 10 };
        let mut digits = [0; 64];
        for (pair, byte) in digits.chunks_exact_mut(2).zip(self.0) {
            (pair[0], pair[1]) = (digit(byte >> 4), digit(byte & 15));
        }
        digits
    }

    pub(crate) fn from_hex(text: &str) -> Option<Key> {
        let digits: &[u8; 64] = text.as_bytes().try_into().ok()?;
        let is_hex = digits.iter().fold(true, |all, digit| all & digit.is_ascii_hexdigit());
        let nibbles = digits.map(|digit| (digit & 15) + 9 * (digit >> 6));
        is_hex.then(|| Key(std::array::from_fn(|at| nibbles[2 * at] << 4 | nibbles[2 * at + 1])))
    }

    fn with_hex<T>(&self, using: impl FnOnce(&str) -> T) -> T {
        using(str::from_utf8(&self.hex()).unwrap_or_default())
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.with_hex(|hex| f.pad(hex))
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

const A_KEY: &str = "a key: 64 hex digits";

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            self.with_hex(|hex| serializer.serialize_str(hex))
        } else {
            serializer.serialize_bytes(&self.0)
        }
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Key, D::Error> {
        if deserializer.is_human_readable() {
            deserializer.deserialize_str(HexOrBytes)
        } else {
            deserializer.deserialize_bytes(HexOrBytes)
        }
    }
}

struct HexOrBytes;

impl de::Visitor<'_> for HexOrBytes {
    type Value = Key;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(A_KEY)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Key, E> {
        Key::from_hex(text).ok_or_else(|| E::custom(format_args!("expected {A_KEY}")))
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Key, E> {
        bytes.try_into().map(Key).map_err(E::custom)
    }
}

#[test]
fn a_key_reads_back_from_its_hex_in_either_case() {
    let key = Key::of("crawler", "html", "https://example.org/");
    assert_eq!(key.to_string(), hex::encode(key.0));
    assert_eq!(Key::from_hex(&key.to_string()), Some(key));
    assert_eq!(Key::from_hex(&key.to_string().to_uppercase()), Some(key));
    for bad in ["g".repeat(64), "0".repeat(63), "é".repeat(32)] {
        assert_eq!(Key::from_hex(&bad), None);
    }
}
