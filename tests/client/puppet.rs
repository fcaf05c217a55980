//! A worker whose every run waits for the test to say how it ends.

use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};
use warrener::{Client, Error, Failure, Outcome, Run, Stop, Worker};

use crate::soon;

pub struct Puppet {
    pub stop: Stop,
    pub task: JoinHandle<Result<(), Error>>,
    turns: mpsc::UnboundedReceiver<Turn>,
}

/// A run in progress. If this is dropped, the run hangs.
pub struct Turn {
    pub job: Run,
    ending: oneshot::Sender<Result<Outcome, Failure>>,
}

/// Where a worker gets its jobs.
#[derive(Clone, Copy)]
pub enum Source {
    Leader,
    Queue,
}

impl Source {
    pub const BOTH: [Source; 2] = [Source::Leader, Source::Queue];

    /// Works the kind `default`.
    pub async fn worker(self, client: &Client, concurrency: usize) -> Worker {
        let worker = Worker::new(client, "default").concurrency(concurrency);
        match self {
            Source::Leader => worker,
            Source::Queue => worker.queue(client.declare("default").await.unwrap()),
        }
    }

    pub async fn puppet(self, client: &Client, concurrency: usize) -> Puppet {
        Puppet::of(self.worker(client, concurrency).await)
    }
}

impl Puppet {
    /// Works the kind `default`.
    pub fn with_slots(client: &Client, concurrency: usize) -> Puppet {
        Puppet::of(Worker::new(client, "default").concurrency(concurrency))
    }

    pub fn of(worker: Worker) -> Puppet {
        let (stop, (begun, turns)) = (Stop::new(), mpsc::unbounded_channel());
        let task = tokio::spawn(worker.stopped_by(&stop).run(move |job| {
            let (ending, ended) = oneshot::channel();
            let _ = begun.send(Turn { job, ending });
            async {
                match ended.await {
                    Ok(ended) => ended,
                    Err(_) => std::future::pending().await,
                }
            }
        }));
        Puppet { stop, task, turns }
    }

    pub async fn next(&mut self) -> Turn {
        soon(self.turns.recv()).await.expect("the worker still works")
    }

    /// Whether no run has begun that the test has not taken.
    pub fn is_quiet(&self) -> bool {
        self.turns.is_empty()
    }

    /// Waits for the worker to return, and checks that it began no run which the test did not take.
    pub async fn stopped(mut self) {
        soon(self.task).await.unwrap().unwrap();
        assert_eq!(self.turns.try_recv().ok().map(|turn| turn.job.url().to_owned()), None);
    }

    pub async fn close(self) {
        self.stop.close();
        self.stopped().await;
    }
}

impl Turn {
    pub fn end(self, ended: Result<Outcome, Failure>) {
        self.ending.send(ended).expect("the handler still runs");
    }

    pub fn done(self) {
        self.end(Ok(Outcome::done()));
    }

    /// Completes when the worker drops the handler.
    pub async fn dropped(mut self) {
        soon(self.ending.closed()).await;
    }
}
