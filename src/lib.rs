//! MongoDB transactions that retry where it is safe and say truthfully what happened.

mod codec;

#[cfg(feature = "testing")]
pub mod testing;
