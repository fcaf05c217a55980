//! Keeps the endpoints as their file has them, or as it last had them when it could be read.

use std::{
    collections::HashMap,
    fs::File,
    io::Read,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use tokio::{sync::Mutex, task::spawn_blocking, time::sleep};
use tracing::{error, info, warn};

use super::endpoint::{self, Endpoint};
use crate::{
    client::Failure,
    protocol::{Job, host_lane},
};

const FILE_BYTES: usize = 32 << 20;
/// A file that changed more recently than this may be half written.
const SETTLE_FOR: Duration = Duration::from_millis(200);
/// How many times to wait for that, before going on with the endpoints as they were.
const SETTLE_TRIES: usize = 10;
const CHECK_EVERY: Duration = Duration::from_secs(1);

struct Endpoints {
    by_lane: HashMap<String, Arc<Endpoint>>,
    /// The lanes whose names spell a host otherwise than its lane does, as `Example.org` does.
    by_host: HashMap<String, Arc<Endpoint>>,
    /// Some lane has a secret.
    signs: bool,
}

pub(crate) struct EndpointsFile {
    path: PathBuf,
    loaded: Mutex<Loaded>,
}

struct Loaded {
    /// Of the file that was read last, even if it was broken.
    version: Version,
    endpoints: Endpoints,
}

/// Differs once a file has been written or replaced. `None` if there is no file.
type Version = Option<(u64, u64, i64, i64)>;

impl EndpointsFile {
    /// Reads the file, and goes on checking it, so that a mistake is logged before a job needs it.
    pub async fn open(path: &Path) -> Result<Arc<EndpointsFile>, String> {
        let version = version(path).await;
        let endpoints = read(path).await;
        let endpoints = endpoints.map_err(|cause| format!("{}: {cause}", path.display()))?;
        let loaded = Mutex::new(Loaded { version, endpoints });
        let file = Arc::new(EndpointsFile { path: path.to_owned(), loaded });
        let watched = Arc::downgrade(&file);
        tokio::spawn(async move {
            while let Some(file) = watched.upgrade() {
                file.refresh().await;
                sleep(CHECK_EVERY).await;
            }
        });
        Ok(file)
    }

    /// A job that starts after the file was saved gets what was saved. Where the file has secrets,
    /// a job that names a lane which is not in it fails: that is a typo, or the file is late.
    pub(super) async fn endpoint(&self, job: &Job) -> Result<Option<Arc<Endpoint>>, Failure> {
        let lane = job.locate().1.unwrap_or_default();
        self.refresh().await;
        let Endpoints { by_lane, by_host, signs } = &self.loaded.lock().await.endpoints;
        // Lanes that jobs name may differ only in case, and must not share secrets.
        let found = by_lane.get(&lane).or(by_host.get(&lane).filter(|_| job.lane.is_none()));
        if found.is_none() && *signs {
            if job.lane.is_some() {
                let cure = "add it, with no secrets if its jobs are to go unsigned";
                return Err(
                    format!("the lane `{lane}` is not in the endpoints file; {cure}").into()
                );
            }
            warn!(?lane, "the job's host is not in the endpoints file, so it goes unsigned");
        }
        Ok(found.cloned())
    }

    async fn refresh(&self) {
        let mut seen = version(&self.path).await;
        let mut loaded = self.loaded.lock().await;
        for _ in 0..SETTLE_TRIES {
            // Another job may have read a newer one while this waited for the lock.
            if seen == loaded.version || version(&self.path).await == loaded.version {
                return;
            }
            sleep(SETTLE_FOR).await;
            let endpoints = read(&self.path).await;
            let before = std::mem::replace(&mut seen, version(&self.path).await);
            if before != seen {
                continue;
            }
            loaded.version = seen;
            let file = self.path.display();
            match endpoints {
                Ok(endpoints) => {
                    info!(%file, lanes = endpoints.by_lane.len(), "the endpoints have been read again");
                    loaded.endpoints = endpoints;
                }
                Err(cause) => error!(%file, "the last good endpoints stay in use: {cause}"),
            }
            return;
        }
    }
}

async fn version(path: &Path) -> Version {
    let file = tokio::fs::metadata(path).await.ok()?;
    Some((file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
}

async fn read(path: &Path) -> Result<Endpoints, String> {
    let path = path.to_owned();
    let reading = spawn_blocking(move || {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| format!("cannot read it: {error}"))?;
        let (text, _, is_garbled) = encoding_rs::UTF_8.decode(&bytes);
        if bytes.len() > FILE_BYTES {
            return Err("it is larger than 32 MiB; share its lanes among kinds of worker".into());
        } else if is_garbled {
            return Err("it is not UTF-8; save it as UTF-8".into());
        } else if text.is_empty() {
            // A shell empties a file before the command that fills it has run.
            return Err("it is empty; if no lane has an endpoint, write a # comment in it".into());
        }
        let endpoints = endpoint::parse_all(&text)?.into_iter();
        let by_lane: HashMap<_, _> = endpoints.map(|(lane, it)| (lane, Arc::new(it))).collect();
        let by_host = by_lane.iter().filter_map(|(lane, endpoint)| {
            Some((host_lane(lane).filter(|host| host != lane)?, endpoint.clone()))
        });
        let signs = by_lane.values().any(|endpoint| !endpoint.secrets.is_empty());
        Ok(Endpoints { by_host: by_host.collect(), by_lane, signs })
    });
    reading.await.map_err(|error| error.to_string())?
}
