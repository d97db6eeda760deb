//! Lists sagas, a page at a time.

use futures_util::TryStreamExt;
use mongodb::bson::{DateTime, Document, doc};
use serde::Deserialize;

use super::{SagaError, Sagas, Status, Summary, record::parse};

const PAGE: i64 = 100;

/// A search for sagas. Made by [`Sagas::list`].
#[derive(Clone, Debug)]
#[must_use = "nothing happens until `.page()` is awaited"]
pub struct List {
    sagas: Sagas,
    status: Option<Status>,
    after: String,
}

#[derive(Deserialize)]
struct Row {
    #[serde(rename = "_id")]
    id: String,
    name: String,
    status: Status,
    started_at: DateTime,
    problem: Option<String>,
}

impl Sagas {
    /// Begins a search, which finds every saga unless it is narrowed.
    pub fn list(&self) -> List {
        List {
            sagas: self.clone(),
            status: None,
            after: String::new(),
        }
    }
}

impl List {
    /// Only sagas with this status.
    pub fn status(mut self, status: Status) -> Self {
        self.status = Some(status);
        self
    }

    /// Only sagas whose id sorts after this one. For the next page, pass the last id of a page.
    pub fn after(mut self, id: &str) -> Self {
        self.after = id.to_owned();
        self
    }

    /// Reads the first 100 sagas that match, by id.
    ///
    /// # Errors
    ///
    /// If the sagas cannot be read.
    pub async fn page(&self) -> Result<Vec<Summary>, SagaError> {
        let store = &self.sagas.0;
        let mut filter = doc! { "_id": { "$gt": &self.after } };
        if let Some(status) = self.status {
            filter.insert("status", status.code());
        }
        let search = async {
            let fields = doc! { "name": 1, "status": 1, "started_at": 1, "problem": 1 };
            let find = store.heads.find(filter).projection(fields).limit(PAGE);
            find.sort(doc! { "_id": 1 }).await?.try_collect().await
        };
        let heads: Vec<Document> = store.bounded(search).await?;
        heads.into_iter().map(summary).collect()
    }
}

fn summary(head: Document) -> Result<Summary, SagaError> {
    let row: Row = parse(head)?;
    Ok(Summary {
        id: row.id,
        name: row.name,
        status: row.status,
        started_at: row.started_at,
        problem: row.problem,
    })
}
