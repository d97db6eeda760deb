//! The serializer that turns any value into a tree.

use std::any::type_name;
use std::collections::{BTreeSet, BinaryHeap, HashSet};
use std::fmt::{Display, Write};

use serde::ser::{self, Serialize};

use super::error::{Cause, CodecError};
use super::node::{Data, Depth, Node};

type Name = &'static str;
type Result<T = Node> = std::result::Result<T, CodecError>;

pub(super) fn capture<T: Serialize + ?Sized>(value: &T) -> Result {
    value.serialize(Capture(Depth::SERDE))
}

/// Serde has no notion of a set, so only the collection's type reveals one. Both names come from
/// the same compiler, so nothing rests on how it spells them.
fn is_unordered<Collection>() -> bool {
    let path = |name: Name| name.split('<').next();
    [
        type_name::<&HashSet<()>>(),
        type_name::<&BTreeSet<()>>(),
        type_name::<&BinaryHeap<()>>(),
    ]
    .map(path)
    .contains(&path(type_name::<Collection>()))
}

/// Leaves `is_human_readable` true: serde's buffer for untagged and flattened types always says
/// so when reading, and writing has to agree with it.
#[derive(Clone, Copy)]
struct Capture(Depth);

impl Capture {
    fn child<T: Serialize + ?Sized>(self, value: &T) -> Result {
        value.serialize(Self(self.0.descend()?))
    }

    fn open<Part>(self, type_name: Name, variant: Option<Name>) -> Result<Compound<Part>> {
        Ok(Compound {
            capture: self,
            type_name,
            variant,
            parts: Vec::new(),
            pending_key: None,
        })
    }
}

macro_rules! scalars {
    ($($method:ident($type:ty) => $data:path,)*) => {$(
        fn $method(self, value: $type) -> Result {
            Ok($data(value.into()).named(stringify!($type)))
        }
    )*};
}

impl ser::Serializer for Capture {
    type Ok = Node;
    type Error = CodecError;
    type SerializeSeq = Items;
    type SerializeTuple = Items;
    type SerializeTupleStruct = Items;
    type SerializeTupleVariant = Items;
    type SerializeMap = Entries;
    type SerializeStruct = Entries;
    type SerializeStructVariant = Entries;

    scalars! {
        serialize_bool(bool) => Data::Bool,
        serialize_i8(i8) => Data::signed,
        serialize_i16(i16) => Data::signed,
        serialize_i32(i32) => Data::signed,
        serialize_i64(i64) => Data::signed,
        serialize_i128(i128) => Data::signed,
        serialize_u8(u8) => Data::NonNegative,
        serialize_u16(u16) => Data::NonNegative,
        serialize_u32(u32) => Data::NonNegative,
        serialize_u64(u64) => Data::NonNegative,
        serialize_u128(u128) => Data::NonNegative,
        serialize_f32(f32) => Data::Float,
        serialize_f64(f64) => Data::Float,
        serialize_char(char) => Data::Text,
        serialize_bytes(&[u8]) => Data::Bytes,
    }

    fn serialize_str(self, value: &str) -> Result {
        Ok(Node::text(value))
    }

    // Serde's default panics if `Display` fails.
    fn collect_str<T: Display + ?Sized>(self, value: &T) -> Result {
        let mut text = String::new();
        write!(text, "{value}").map_err(|_| Cause::Unserializable)?;
        Ok(Node::text(text))
    }

    fn serialize_none(self) -> Result {
        Ok(Data::Null.named("option"))
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result {
        Ok(Data::Some(Box::new(self.child(value)?)).named("option"))
    }

    fn serialize_unit(self) -> Result {
        Ok(Data::Null.named("unit"))
    }

    fn serialize_unit_struct(self, name: Name) -> Result {
        Ok(Data::Null.named(name))
    }

    fn serialize_unit_variant(self, name: Name, _: u32, variant: Name) -> Result {
        Ok(Data::Variant(variant, None).named(name))
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(self, name: Name, value: &T) -> Result {
        Ok(Data::Newtype(Box::new(self.child(value)?)).named(name))
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        name: Name,
        _: u32,
        variant: Name,
        value: &T,
    ) -> Result {
        Ok(Data::Variant(variant, Some(Box::new(self.child(value)?))).named(name))
    }

    fn collect_seq<I: IntoIterator<Item: Serialize>>(self, collection: I) -> Result {
        let mut items = Vec::new();
        for item in collection {
            items.push(self.child(&item)?);
        }
        let data = if is_unordered::<I>() {
            Data::Set
        } else {
            Data::Sequence
        };
        Ok(data(items).named("seq"))
    }

    fn serialize_seq(self, _: Option<usize>) -> Result<Items> {
        self.open("seq", None)
    }

    fn serialize_tuple(self, _: usize) -> Result<Items> {
        self.open("tuple", None)
    }

    fn serialize_tuple_struct(self, name: Name, _: usize) -> Result<Items> {
        self.open(name, None)
    }

    fn serialize_tuple_variant(self, name: Name, _: u32, variant: Name, _: usize) -> Result<Items> {
        self.open(name, Some(variant))
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Entries> {
        self.open("map", None)
    }

    fn serialize_struct(self, name: Name, _: usize) -> Result<Entries> {
        self.open(name, None)
    }

    fn serialize_struct_variant(
        self,
        name: Name,
        _: u32,
        variant: Name,
        _: usize,
    ) -> Result<Entries> {
        self.open(name, Some(variant))
    }
}

/// A sequence or a map whose parts are still arriving.
struct Compound<Part> {
    capture: Capture,
    type_name: Name,
    variant: Option<Name>,
    parts: Vec<Part>,
    pending_key: Option<Node>,
}

type Items = Compound<Node>;
type Entries = Compound<(Node, Node)>;

impl<Part> Compound<Part> {
    fn close(self, data: fn(Vec<Part>) -> Data) -> Result {
        if self.pending_key.is_some() {
            return Err(Cause::Unserializable.into());
        }
        let node = data(self.parts).named(self.type_name);
        Ok(match self.variant {
            Some(variant) => Data::Variant(variant, Some(Box::new(node))).named(self.type_name),
            None => node,
        })
    }
}

macro_rules! sequences {
    ($($trait:ident::$method:ident),*) => {$(
        impl ser::$trait for Items {
            type Ok = Node;
            type Error = CodecError;

            fn $method<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
                self.parts.push(self.capture.child(value)?);
                Ok(())
            }

            fn end(self) -> Result {
                self.close(Data::Sequence)
            }
        }
    )*};
}

sequences!(
    SerializeSeq::serialize_element,
    SerializeTuple::serialize_element,
    SerializeTupleStruct::serialize_field,
    SerializeTupleVariant::serialize_field
);

macro_rules! structs {
    ($($trait:ident),*) => {$(
        impl ser::$trait for Entries {
            type Ok = Node;
            type Error = CodecError;

            fn serialize_field<T: Serialize + ?Sized>(&mut self, key: Name, value: &T) -> Result<()> {
                self.parts.push((Node::text(key), self.capture.child(value)?));
                Ok(())
            }

            fn end(self) -> Result {
                self.close(Data::Map)
            }
        }
    )*};
}

structs!(SerializeStruct, SerializeStructVariant);

impl ser::SerializeMap for Entries {
    type Ok = Node;
    type Error = CodecError;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<()> {
        match self.pending_key.replace(self.capture.child(key)?) {
            Some(_) => Err(Cause::Unserializable.into()),
            None => Ok(()),
        }
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<()> {
        let key = self.pending_key.take().ok_or(Cause::Unserializable)?;
        self.parts.push((key, self.capture.child(value)?));
        Ok(())
    }

    fn end(self) -> Result {
        self.close(Data::Map)
    }
}
