//! The hash that identifies a work.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use sha2::{Digest, Sha256};

/// The SHA-256 that identifies a work. It displays as lower-case hex.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub(crate) [u8; 32]);

impl Key {
    pub(crate) const MIN: Key = Key([0; 32]);

    /// Each part carries its length, so that `("a", "bc")` and `("ab", "c")` differ.
    pub(crate) fn of(worker: &str, processor: &str, url: &str) -> Key {
        let mut hash = Sha256::new();
        for part in [worker, processor, url] {
            hash.update((part.len() as u32).to_be_bytes());
            hash.update(part);
        }
        Key(hash.finalize().into())
    }

    fn with_hex<T>(&self, using: impl FnOnce(&str) -> T) -> T {
        let mut digits = [0; 64];
        for (pair, byte) in digits.chunks_exact_mut(2).zip(self.0) {
            pair[0] = b"0123456789abcdef"[usize::from(byte >> 4)];
            pair[1] = b"0123456789abcdef"[usize::from(byte & 15)];
        }
        using(str::from_utf8(&digits).unwrap_or_default())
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

impl FromStr for Key {
    type Err = String;

    fn from_str(text: &str) -> Result<Key, String> {
        if text.len() != 64
            || !text.bytes().fold(true, |all, digit| all & digit.is_ascii_hexdigit())
        {
            return Err(format!("expected {A_KEY}"));
        }
        // With no branch on each digit: a key's are random, and every answer has one.
        let nibble = |at: usize| (text.as_bytes()[at] & 15) + 9 * (text.as_bytes()[at] >> 6);
        Ok(Key(std::array::from_fn(|at| nibble(2 * at) << 4 | nibble(2 * at + 1))))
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
        text.parse().map_err(E::custom)
    }

    fn visit_bytes<E: de::Error>(self, bytes: &[u8]) -> Result<Key, E> {
        bytes.try_into().map(Key).map_err(E::custom)
    }
}

#[test]
fn a_key_reads_back_from_its_hex_in_either_case() {
    let key = Key::of("crawler", "html", "https://example.org/");
    assert_eq!(key.to_string(), hex::encode(key.0));
    assert_eq!(key.to_string().parse(), Ok(key));
    assert_eq!(key.to_string().to_uppercase().parse(), Ok(key));
    assert!("g".repeat(64).parse::<Key>().is_err() && "0".repeat(63).parse::<Key>().is_err());
}
