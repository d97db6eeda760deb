use std::collections::{BinaryHeap, HashMap, HashSet};

use serde_json::json;

use super::*;

#[test]
fn version_1_is_pinned() {
    assert_eq!(
        print(()),
        "c0db54e652c25c024e1e4c331303bdb8cf1157e069c0c6a56827a4f5f24b2e58"
    );
    assert_eq!(
        print(json!({ "to": "bo", "amount": 5 })),
        "38128b665ffe45c190764b7c8961c4ab71242555776fda4bbdc1072ec6ba6f41"
    );
    assert_eq!(
        print(sample()),
        "12e7ac0066b7101e6166b1b525bc03a2f72ea98d4132918e814255e3a399faa3"
    );
    assert_eq!(
        print(bson_types()),
        "5129115e8f1d098cc8d4ceb21aab20d943659946da4fd8b58e946ef8fecffd00"
    );
    assert_eq!(
        print(bson::Uuid::from_bytes([0xab; 16])),
        print("abababab-abab-abab-abab-abababababab")
    );
}

#[test]
fn widths_do_not_matter() {
    for other in [
        print(7_u8),
        print(7_i64),
        print(7_u128),
        print(Bson::Int32(7)),
    ] {
        assert_eq!(print(7_i8), other);
    }
    assert_eq!(print(-7_i8), print(-7_i128));
    assert_eq!(print(0.5_f32), print(0.5_f64));
    assert_eq!(print(0.0), print(-0.0));
    assert_eq!(print(f32::NAN), print(-f64::NAN));
}

#[test]
fn the_order_of_fields_and_sets_does_not_matter() {
    #[derive(Serialize)]
    struct Transfer {
        to: &'static str,
        amount: u8,
    }
    assert_eq!(
        print(Transfer {
            to: "bo",
            amount: 5
        }),
        print(doc! { "amount": 5_i64, "to": "bo" })
    );
    let sorted = print(BTreeSet::from_iter(0..100));
    assert_eq!(print(HashSet::<i32>::from_iter(0..100)), sorted);
    assert_eq!(print(BinaryHeap::from_iter(0..100)), sorted);
}

#[test]
fn different_requests_differ() {
    let prints = [
        print(1),
        print(-1),
        print("1"),
        print(1.0),
        print(true),
        print([1]),
        print(u128::MAX),
        print(0.1_f32),
        print(0.1_f64),
        print(f64::NAN),
        print(ByteBuf::from(*b"1")),
        print(["ab", "c"]),
        print(["a", "bc"]),
        print(vec![1, 2]),
        print(vec![2, 1]),
        print(json!([[1], 2])),
        print(json!([[1, 2]])),
        print(vec![HashSet::from([1]), HashSet::from([2])]),
        print(vec![HashSet::from([2]), HashSet::from([1])]),
        print(None::<u8>),
        print(Some(None::<u8>)),
        print(Some(Some(None::<u8>))),
        print(""),
        print(json!([])),
        print(json!({})),
        print(json!({ "a": null })),
        print(json!({ "a": 1, "b": 2 })),
        print(json!({ "a": 2, "b": 1 })),
        print(HashMap::from([(1, 1)])),
        print(HashMap::from([("1", 1)])),
        print(Shape::Unit),
        print(Shape::Other),
        print("Unit"),
        print(Shape::Newtype(None)),
        print(Ok::<u8, u8>(1)),
        print(Err::<u8, u8>(1)),
        print(object_id()),
        print(object_id().to_hex()),
        print(json!({ "$oid": object_id().to_hex() })),
    ];
    for (index, print) in prints.iter().enumerate() {
        assert!(!prints[..index].contains(print), "request {index} collides");
    }
}

#[test]
fn the_name_counts_and_does_not_run_into_the_request() {
    assert_ne!(
        fingerprint("a", "c").unwrap(),
        fingerprint("b", "c").unwrap()
    );
    assert_ne!(
        fingerprint("ab", "c").unwrap(),
        fingerprint("a", "bc").unwrap()
    );
}
