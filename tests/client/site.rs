//! A web server on loopback that answers as a test says, and remembers what it was asked.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use axum::{
    Router,
    http::{HeaderMap, Method, Uri},
    response::Response,
};
use tokio::net::TcpListener;

pub struct Site {
    pub port: u16,
    visits: Arc<Mutex<Vec<Visit>>>,
}

#[derive(Clone, Debug)]
pub struct Visit {
    pub method: Method,
    pub path: String,
    pub headers: HeaderMap,
    pub body: String,
    pub at: Instant,
    /// How often its path was asked for before.
    pub earlier: usize,
}

impl Site {
    /// It serves until the test's runtime ends.
    pub async fn new(answer: impl Fn(&Visit) -> Response + Send + Sync + 'static) -> Site {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let site = Site { port: listener.local_addr().unwrap().port(), visits: Arc::default() };
        let (answer, visits) = (Arc::new(answer), site.visits.clone());
        let serve = move |method: Method, uri: Uri, headers: HeaderMap, body: String| async move {
            let (mut visits, path) = (visits.lock().unwrap(), uri.to_string());
            let earlier = visits.iter().filter(|visit| visit.path == path).count();
            let visit = Visit { method, path, headers, body, at: Instant::now(), earlier };
            visits.push(visit.clone());
            answer(&visit)
        };
        tokio::spawn(axum::serve(listener, Router::new().fallback(serve)).into_future());
        site
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn visits(&self) -> Vec<Visit> {
        self.visits.lock().unwrap().clone()
    }

    pub fn visits_to(&self, path: &str) -> Vec<Visit> {
        self.visits().into_iter().filter(|visit| visit.path == path).collect()
    }
}

impl Visit {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}
