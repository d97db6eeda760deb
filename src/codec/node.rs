//! A value as serde describes it: the tree that the other parts of the codec share.

use super::error::{Cause, CodecError};

pub(super) struct Node {
    /// The name that serde gave: a struct's or an enum's, or else `"u8"`, `"tuple"` and the like.
    pub(super) type_name: &'static str,
    pub(super) data: Data,
}

pub(super) enum Data {
    Null,
    Bool(bool),
    NonNegative(u128),
    Negative(i128),
    Float(f64),
    Text(String),
    Bytes(Vec<u8>),
    Some(Box<Node>),
    Newtype(Box<Node>),
    Sequence(Vec<Node>),
    Set(Vec<Node>),
    Map(Vec<(Node, Node)>),
    Variant(&'static str, Option<Box<Node>>),
}

impl Data {
    pub(super) fn signed(value: i128) -> Self {
        u128::try_from(value).map_or(Self::Negative(value), Self::NonNegative)
    }

    pub(super) fn named(self, type_name: &'static str) -> Node {
        Node {
            type_name,
            data: self,
        }
    }
}

impl Node {
    pub(super) fn text(text: impl Into<String>) -> Self {
        Data::Text(text.into()).named("str")
    }

    /// Whether a `Some` around this needs a marker, to tell it from `None`.
    pub(super) fn is_null_inside(&self) -> bool {
        match &self.data {
            Data::Null => true,
            Data::Some(inner) | Data::Newtype(inner) => inner.is_null_inside(),
            _ => false,
        }
    }
}

/// How many more levels a walk may descend.
#[derive(Clone, Copy)]
pub(super) struct Depth(u16);

impl Depth {
    /// Protects the stack. Options and newtypes count, since a type can recurse through them alone.
    pub(super) const SERDE: Self = Self(256);
    /// Leaves room under MongoDB's 100 levels for the documents around a value.
    pub(super) const STORED: Self = Self(64);

    pub(super) fn descend(self) -> Result<Self, CodecError> {
        Ok(Self(self.0.checked_sub(1).ok_or(Cause::TooDeep)?))
    }
}
