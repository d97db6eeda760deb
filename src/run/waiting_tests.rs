//! How a call waits for its turn, in virtual time. No attempt is made, so no server is needed.

use std::{
    net::TcpListener,
    sync::{Arc, Mutex},
    time::Duration,
};

use mongodb::{Client, error::Error as MongoError};
use tokio::time::{Instant, sleep, timeout};

use super::{Call, Cancel, Named, Plan, Services, run, wait};
use crate::{
    Category, Error, Limit, Policy, Reason, Txn,
    queue::{KeyTable, Line, Place},
};

const SECOND: Duration = Duration::from_secs(1);

struct Scene {
    services: Arc<Services>,
    table: Arc<Mutex<KeyTable>>,
    _silent_server: TcpListener,
}

impl Scene {
    async fn new() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let uri = format!("mongodb://{}", listener.local_addr().unwrap());
        Self {
            services: Arc::new(Services::new(Client::with_uri_str(uri).await.unwrap())),
            table: Arc::default(),
            _silent_server: listener,
        }
    }

    fn line(&self) -> Line {
        Line::Keys(self.table.clone(), [1].into())
    }

    fn plan(&self) -> Box<Plan> {
        let named = Named::new("waiting".to_owned());
        let mut plan = Plan::new(self.services.clone(), named, Policy::interactive());
        plan.line = self.line();
        plan
    }

    async fn fail_behind_a_holder(&self, cancel: Cancel<'_>) -> crate::Failure {
        let mut holder = Place::new(self.line());
        holder.enter().await;
        let work = async |_: &mut Txn| Ok::<_, MongoError>(());
        match run(self.plan(), cancel, None, work).await.0 {
            Err(Error::Failed(failure)) => failure,
            other => panic!("{other:?}"),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn waiting_counts_against_the_deadline_and_the_failure_says_so() {
    let (scene, start) = (Scene::new().await, Instant::now());
    let failure = scene.fail_behind_a_holder(Cancel::default()).await;
    assert!((SECOND * 4..=SECOND * 5).contains(&start.elapsed()));
    assert_eq!(failure.reason(), Reason::QueueTimeout);
    assert_eq!(failure.timeout(), Some(Limit::Deadline));
    assert_eq!(failure.attempts(), 0);
    assert!(failure.to_string().contains("in the queue"), "{failure}");
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_waiter_frees_its_place() {
    let (scene, mut cancel) = (Scene::new().await, Cancel::default());
    cancel.add(sleep(SECOND));
    let failure = scene.fail_behind_a_holder(cancel).await;
    assert_eq!(failure.reason(), Reason::Cancelled);
    assert_eq!(failure.report().queued, SECOND);
    assert!(!Place::new(scene.line()).enter().await);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_pauses_for_another_category_holds_nobody_up() {
    let scene = Scene::new().await;
    let mut pausing = Call::start(*scene.plan());
    pausing.place.enter().await;
    tokio::spawn(async move {
        let (pause, category) = (Duration::from_millis(10), Some(Category::Lock));
        wait(&mut pausing, &mut Cancel::default(), pause, category).await
    });
    let mut next = Place::new(scene.line());
    assert!(
        timeout(Duration::from_millis(1), next.enter())
            .await
            .is_ok()
    );
}
