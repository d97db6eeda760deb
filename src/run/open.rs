//! Opens an attempt's transaction, without a round trip when all is well.

use std::sync::{Arc, OnceLock, atomic::Ordering::Relaxed};

use futures_util::FutureExt;
use mongodb::{
    Client, ClientSession, ServerType, bson::doc, error::Error as MongoError,
    options::SelectionCriteria,
};

use super::call::Call;
use crate::classify::is_unreached;

pub(super) fn transaction(
    call: &Call,
) -> impl Future<Output = Result<ClientSession, MongoError>> + use<> {
    let (client, claim) = (call.services.client.clone(), call.claim.clone());
    let (options, after) = (call.options.clone(), call.after.clone());
    async move {
        if let Some(claim) = claim {
            claim.store.prepare().await?;
        }
        let mut session = client.start_session().await?;
        if let Some(time) = after {
            time.advance(&mut session);
        }
        let start = session.start_transaction().with_options(options.clone());
        match start.await {
            // The driver did not wait for a server. A command does, and says why there is none.
            Err(error) if is_unreached(&error) => {
                let admin = client.database("admin");
                admin.run_command(doc! { "ping": 1 }).await?;
                session.start_transaction().with_options(options).await?;
            }
            started => started?,
        }
        Ok(session)
    }
}

/// Behind a load balancer the driver hands the reply of a dropped operation to the next command on
/// the connection. Once a closure has run it is too late to refuse: even the abort would take that
/// reply, and leave its own in the client's pool for someone else's operation.
pub(super) fn is_load_balanced(call: &Call) -> bool {
    let known_not_to_be = &call.named.unbalanced;
    if known_not_to_be.load(Relaxed) {
        return false;
    }
    let seen = first_server_type(&call.services.client);
    let balanced = seen == Some(ServerType::LoadBalancer);
    known_not_to_be.store(seen.is_some() && !balanced, Relaxed);
    balanced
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
