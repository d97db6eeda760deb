//! Where a commit is in the cluster's history.

use mongodb::{
    ClientSession, ClusterTime,
    bson::{self, Document, Timestamp},
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};

/// A point in the cluster's history at which a commit is visible.
///
/// Give it to [`Transaction::after`](crate::Transaction::after) or to a session of your own, in
/// this process or another, to read that commit's writes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct CommitTime {
    /// The session's operation time.
    pub operation_time: Timestamp,
    /// The session's cluster time. It serializes as opaque text, because the server checks BSON
    /// types in its signature that other formats would lose.
    #[serde(serialize_with = "to_hex", deserialize_with = "from_hex")]
    pub cluster_time: ClusterTime,
}

impl CommitTime {
    pub(crate) fn of(session: &ClientSession) -> Option<Self> {
        Some(Self {
            operation_time: session.operation_time()?,
            cluster_time: session.cluster_time()?.clone(),
        })
    }

    /// Makes a causally consistent `session` read from this point or later.
    pub fn advance(&self, session: &mut ClientSession) {
        session.advance_cluster_time(&self.cluster_time);
        session.advance_operation_time(self.operation_time);
    }
}

fn to_hex<S: Serializer>(time: &ClusterTime, out: S) -> Result<S::Ok, S::Error> {
    let time = time.serialize(bson::Serializer::new());
    let wrapped = bson::doc! { "t": time.map_err(ser::Error::custom)? };
    let mut bytes = Vec::new();
    wrapped.to_writer(&mut bytes).map_err(ser::Error::custom)?;
    out.serialize_str(&String::from_iter(bytes.iter().map(|b| format!("{b:02x}"))))
}

fn from_hex<'de, D: Deserializer<'de>>(input: D) -> Result<ClusterTime, D::Error> {
    // Several times a real one. It keeps deeply nested input from exhausting the stack.
    const LONGEST: usize = 1024;
    let hex = String::deserialize(input)?;
    let read = || {
        let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
        let bytes: Vec<u8> = (0..hex.len()).step_by(2).map(byte).collect::<Option<_>>()?;
        let time = Document::from_reader(&*bytes).ok()?.remove("t")?;
        ClusterTime::deserialize(bson::Deserializer::new(time)).ok()
    };
    let time = (hex.len() <= LONGEST).then(read).flatten();
    time.ok_or_else(|| de::Error::custom("not a cluster time that `CommitTime` wrote"))
}
