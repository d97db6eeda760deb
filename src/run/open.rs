//! Opens an attempt's transaction, without a round trip when all is well.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use futures_util::FutureExt;
use mongodb::{
    Client, ClientSession, ServerType,
    bson::{Bson, doc},
    error::Error as MongoError,
    options::SelectionCriteria,
};

use super::call::Call;
use crate::classify::is_unreached;

pub(super) fn transaction(
    call: &Call,
) -> impl Future<Output = Result<Box<ClientSession>, MongoError>> + use<> {
    let (client, claim) = (call.services.client.clone(), call.claim.clone());
    let (options, after) = (call.options.clone(), call.after.clone());
    async move {
        if let Some(claim) = claim {
            claim.store.prepare().await?;
        }
        let mut session = Box::new(client.start_session().await?);
        if let Some(time) = after {
            time.advance(&mut session);
        }
        let start = session.start_transaction().with_options((*options).clone());
        match start.await {
            // The driver did not wait for a server. A command does, and says why there is none.
            Err(error) if is_unreached(&error) => {
                let admin = client.database("admin");
                admin.run_command(doc! { "ping": 1 }).await?;
                session
                    .start_transaction()
                    .with_options((*options).clone())
                    .await?;
            }
            started => started?,
        }
        Ok(session)
    }
}

/// Behind a load balancer the driver hands the reply of a dropped operation to the next command on
/// the connection. Once a closure has run it is too late to refuse: even the abort would take that
/// reply, and leave its own in the client's pool for someone else's operation.
pub(super) fn is_load_balanced(session: &ClientSession) -> bool {
    // A client has no identity to remember it by, but each of its pooled sessions has a random id.
    static KNOWN_NOT_TO_BE: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; 1024];
    let id = random_bits(session);
    let slot = &KNOWN_NOT_TO_BE[id.unwrap_or(0) as usize % KNOWN_NOT_TO_BE.len()];
    if id == Some(slot.load(Relaxed)) {
        return false;
    }
    let seen = first_server_type(&session.client());
    let balanced = seen == Some(ServerType::LoadBalancer);
    if let (Some(id), Some(_), false) = (id, seen, balanced) {
        slot.store(id, Relaxed);
    }
    balanced
}

fn random_bits(session: &ClientSession) -> Option<u64> {
    match session.id().values().next()? {
        Bson::Binary(id) => Some(u64::from_le_bytes(*id.bytes.first_chunk()?)),
        _ => None,
    }
}

/// The driver hides a client's options, but shows its servers to a selection predicate. This one
/// accepts none of them, so the command is never sent.
fn first_server_type(client: &Client) -> Option<ServerType> {
    let seen = Arc::new(OnceLock::new());
    let first_seen = seen.clone();
    let look = SelectionCriteria::Predicate(Arc::new(move |server| {
        first_seen.get_or_init(|| server.server_type());
        false
    }));
    let admin = client.database("admin");
    let ping = admin.run_command(doc! { "ping": 1 });
    ping.selection_criteria(look).into_future().now_or_never();
    seen.get().copied()
}
