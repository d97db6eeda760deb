//! Fingerprints of requests and the stored form of results.
//!
//! Both formats live in users' databases and can never change: `docs/value-encoding.md` defines
//! them. BSON's own serde mapping is not used, since it merges distinct values and rejects others.

mod canonical;
mod capture;
mod error;
mod node;
mod restore;
mod stored;
#[cfg(test)]
mod tests;

use mongodb::bson::Bson;
use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};

use capture::capture;
use error::Cause;
pub(crate) use error::CodecError;

/// Hashes a transaction's name and request, so that equal requests give equal hashes.
pub(crate) fn fingerprint<R: Serialize + ?Sized>(
    name: &str,
    request: &R,
) -> Result<[u8; 32], CodecError> {
    Ok(Sha256::digest(canonical::request(name, &capture(request)?)).into())
}

/// Gives the stored form of `value`, or refuses it if it would not read back as the same value.
pub(crate) fn encode<T: Serialize + DeserializeOwned>(value: &T) -> Result<Bson, CodecError> {
    let original = capture(value)?;
    let stored = stored::write(&original);
    let read_back = capture(&decode::<T>(&stored)?)?;
    if canonical::exact(&original) != canonical::exact(&read_back) {
        return Err(Cause::Altered.into());
    }
    Ok(stored)
}

/// Reads what [`encode`] gave.
pub(crate) fn decode<T: DeserializeOwned>(stored: &Bson) -> Result<T, CodecError> {
    restore::restore(&stored::read(stored)?)
}
