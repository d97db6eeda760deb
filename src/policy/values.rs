//! Values as people write and read them: durations, counts and words.

use std::{fmt, marker::PhantomData, time::Duration};

use serde::{Deserialize, Deserializer, Serializer, de};

/// A duration with its unit, such as `250ms`, `1.5s` or `2 min`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Human(pub Duration);

impl fmt::Display for Human {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = self.0.as_secs_f64();
        let text = if seconds < 1.0 {
            format!("{}ms", (seconds * 1e4).round() / 10.0)
        } else {
            format!("{}s", (seconds * 1e3).round() / 1e3)
        };
        f.pad(&text)
    }
}

pub(crate) fn milliseconds(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}

pub(crate) fn as_ms<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_f64(milliseconds(*duration))
}

/// A number of retries, or `"unlimited"`.
#[derive(Clone, Copy)]
pub(super) struct Count(pub Option<u32>);

/// `"on"` or `"off"`, or a boolean.
#[derive(Clone, Copy)]
pub(super) struct Switch(pub bool);

#[derive(Clone, Copy)]
pub(super) enum Preset {
    Default,
    Interactive,
    Patient,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Shape {
    Exponential,
    Fixed,
    None,
}

/// A value written as text, in any letter case.
trait Written: Sized {
    const EXPECTED: &str;

    fn from_text(lowercase: &str) -> Option<Self>;
}

impl Written for Human {
    const EXPECTED: &str = r#"a duration with its unit, such as "250ms", "1.5s" or "2 min""#;

    fn from_text(text: &str) -> Option<Self> {
        let has_unit = text.ends_with(char::is_alphabetic);
        let duration = humantime::parse_duration(text).ok();
        duration.filter(|_| has_unit).map(Self)
    }
}

impl Written for Count {
    const EXPECTED: &str = r#"a whole number from 0, or "unlimited""#;

    fn from_text(text: &str) -> Option<Self> {
        match text {
            "unlimited" => Some(Self(None)),
            number => number.parse().ok().map(Some).map(Self),
        }
    }
}

impl Written for Switch {
    const EXPECTED: &str = r#""on" or "off""#;

    fn from_text(text: &str) -> Option<Self> {
        match text {
            "on" | "true" => Some(Self(true)),
            "off" | "false" => Some(Self(false)),
            _ => None,
        }
    }
}

impl Written for Preset {
    const EXPECTED: &str = r#""default", "interactive" or "patient""#;

    fn from_text(text: &str) -> Option<Self> {
        match text {
            "default" => Some(Self::Default),
            "interactive" => Some(Self::Interactive),
            "patient" => Some(Self::Patient),
            _ => None,
        }
    }
}

impl Written for Shape {
    const EXPECTED: &str = r#""exponential", "fixed" or "none""#;

    fn from_text(text: &str) -> Option<Self> {
        match text {
            "exponential" => Some(Self::Exponential),
            "fixed" => Some(Self::Fixed),
            "none" => Some(Self::None),
            _ => None,
        }
    }
}

struct WrittenVisitor<T>(PhantomData<T>);

impl<T: Written> WrittenVisitor<T> {
    fn read<E: de::Error>(self, text: &str, found: de::Unexpected<'_>) -> Result<T, E> {
        // Some people and libraries write months that way, and others minutes.
        let mut units = text.split(|c: char| !c.is_alphabetic());
        if units.any(|unit| unit == "M") {
            return Err(E::custom(
                "the unit `M` is ambiguous: write `min`, or give days",
            ));
        }
        T::from_text(&text.trim().to_lowercase()).ok_or_else(|| E::invalid_value(found, &self))
    }
}

impl<T: Written> de::Visitor<'_> for WrittenVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        self.read(text, de::Unexpected::Str(text))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<T, E> {
        self.read(&value.to_string(), de::Unexpected::Bool(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<T, E> {
        self.read(&value.to_string(), de::Unexpected::Signed(value))
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<T, E> {
        self.read(&value.to_string(), de::Unexpected::Unsigned(value))
    }
}

macro_rules! deserialize_as_written {
    ($($value:ty),*) => {$(
        impl<'de> Deserialize<'de> for $value {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any(WrittenVisitor(PhantomData))
            }
        }
    )*};
}
deserialize_as_written!(Human, Count, Switch, Preset, Shape);
