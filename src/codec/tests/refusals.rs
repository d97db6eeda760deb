use serde::ser::{Error, SerializeMap, Serializer};
use serde_json::{Value, json};

use super::*;
use crate::codec::{Cause, CodecError};

#[track_caller]
fn fails<T>(result: Result<T, CodecError>, cause: Cause) {
    assert_eq!(result.err(), Some(cause.into()));
}

#[test]
fn a_value_that_would_change_is_refused() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Cents(u8);
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Overlapping {
        Small(u8),
        Large(u64),
        Named(Cents),
    }
    survives([Overlapping::Small(1), Overlapping::Large(256)]);
    fails(encode(&Overlapping::Large(1)), Cause::Altered);
    fails(encode(&Overlapping::Named(Cents(1))), Cause::Altered);

    #[derive(Serialize, Deserialize)]
    struct Forgetful {
        #[serde(skip_deserializing)]
        amount: u8,
    }
    fails(encode(&Forgetful { amount: 1 }), Cause::Altered);
    fails(
        encode(&doc! { "a": { "$numberLong": "1" } }),
        Cause::Altered,
    );
    fails(
        encode(&doc! { "a": { "$oid": object_id().to_hex() } }),
        Cause::Altered,
    );
}

#[test]
fn nesting_is_limited() {
    let nested = |levels, key: &str| {
        (0..levels).fold(Value::Null, |inner, _| {
            Value::Object([(key.to_owned(), inner)].into_iter().collect())
        })
    };
    assert_eq!(
        decode::<Value>(&encode(&nested(64, "a")).unwrap()).unwrap(),
        nested(64, "a")
    );
    fails(encode(&nested(65, "a")), Cause::TooDeep);
    survives(nested(21, "$a"));
    fails(encode(&nested(22, "$a")), Cause::TooDeep);
    fails(encode(&nested(256, "$a")), Cause::TooDeep);
    assert_ne!(print(nested(256, "a")), print(nested(255, "a")));
    fails(fingerprint("", &nested(257, "a")), Cause::TooDeep);
}

#[test]
fn endless_recursion_is_an_error() {
    struct Endless;
    impl Serialize for Endless {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            serializer.serialize_some(self)
        }
    }
    fails(fingerprint("", &Endless), Cause::TooDeep);

    #[derive(Serialize, Deserialize)]
    struct Chain(Option<Box<Chain>>);
    fails(decode::<Chain>(&Bson::Int32(1)), Cause::TooDeep);
}

#[test]
fn corrupt_data_is_an_error() {
    for stored in [
        doc! { "~int": "1x" },
        doc! { "~int": 1 },
        doc! { "~map": [[1]] },
        doc! { "~map": 1 },
        doc! { "~some": null, "a": 1 },
        doc! { "~newer": 1 },
        doc! { "a": Bson::MinKey },
    ] {
        fails(decode::<Value>(&stored.into()), Cause::Corrupt);
    }
    let length = Cause::Unreadable("a collection has another length");
    fails(decode::<(u8, u8)>(&bson::bson!([1, 2, 3])), length);
    let range = Cause::Unreadable("a value is out of range or malformed");
    fails(decode::<u64>(&Bson::Int64(-1)), range);
    fails(
        decode::<Shape>(&bson::bson!({ "Struct": {} })),
        Cause::MissingField("amount"),
    );
}

#[test]
fn a_map_with_a_key_but_no_value_is_an_error() {
    struct Unpaired;
    impl Serialize for Unpaired {
        fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
            let mut map = serializer.serialize_map(Some(usize::MAX))?;
            map.serialize_key("a")?;
            map.end()
        }
    }
    fails(fingerprint("", &Unpaired), Cause::Unserializable);
}

#[test]
fn errors_hold_no_user_data() {
    struct Failing;
    impl Serialize for Failing {
        fn serialize<S: Serializer>(&self, _: S) -> Result<S::Ok, S::Error> {
            Err(S::Error::custom("secret"))
        }
    }
    #[derive(Debug, Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Strict {}

    let secret = Bson::from("secret");
    for error in [
        fingerprint("secret", &Failing).unwrap_err(),
        decode::<u8>(&secret).unwrap_err(),
        decode::<Shape>(&secret).unwrap_err(),
        decode::<bson::oid::ObjectId>(&secret).unwrap_err(),
        decode::<bson::Binary>(&secret).unwrap_err(),
        decode::<Strict>(&bson::bson!({ "secret": 1 })).unwrap_err(),
        decode::<Document>(&encode(&json!({ "$symbol": "secret" })).unwrap()).unwrap_err(),
    ] {
        let error: Box<dyn std::error::Error + Send + Sync> = error.into();
        assert!(!format!("{error} {error:?}").contains("secret"), "{error}");
    }
}
