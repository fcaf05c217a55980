//! A list, read on a thread of its own and handed over in batches.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, anyhow};
use futures_util::{Stream, stream};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::{
    runtime::Handle,
    sync::{Semaphore, mpsc},
};

use super::{
    list::{self, Entry, Item, Layout, Lines},
    output::note,
};

/// How far the reader may run ahead, in items and in bytes.
const AHEAD_ITEMS: usize = 2 * BATCH_ITEMS;
const AHEAD_BYTES: usize = 8 << 20;
const BATCH_ITEMS: usize = 1_000;
/// A batch ends with the item that takes it past this.
const BATCH_BYTES: usize = 1 << 20;

pub(super) type Input = Lines<Box<dyn Read + Send>>;

/// Where jobs come from.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub(super) struct Source {
    /// Any text that names the thing to work on: a URL, or invoice:42
    #[arg(value_name = "URL")]
    urls: Vec<String>,

    /// A list: plain text, CSV, TSV, JSON Lines of jobs or a sitemap, gzipped or not.
    /// "-" is standard input
    #[arg(long, short, value_name = "FILE")]
    pub file: Option<PathBuf>,
}

pub(super) struct Feed<T> {
    items: mpsc::Receiver<Result<(T, usize)>>,
    room: Arc<Semaphore>,
    /// What ended the input, held back until the items before it have been taken.
    failure: Option<anyhow::Error>,
}

/// A bar on standard error, if that is a terminal, and the name of what is being read.
#[derive(Clone)]
pub(super) struct Progress {
    bar: ProgressBar,
    name: Option<Arc<str>>,
}

impl Source {
    pub fn open(self, layout: Layout) -> Result<(Feed<Entry>, Progress)> {
        let Some(file) = self.file else {
            if let Some(name) = self.urls.iter().find(|url| Path::new(url).is_file()) {
                super::output::note(&format!(
                    "{name} is taken as a name; for its lines, use --file"
                ));
            }
            let entry = |(url, line)| Entry { line, item: Ok(Item::Url(url)) };
            let mut entries = self.urls.into_iter().zip(1..).map(entry);
            let feed = Feed::spawn(move |send| entries.try_for_each(|entry| send(entry, 0)));
            return Ok((feed, Progress { bar: ProgressBar::hidden(), name: None }));
        };
        Feed::list(&file, layout)
    }
}

impl Feed<Entry> {
    pub fn list(file: &Path, layout: Layout) -> Result<(Feed<Entry>, Progress)> {
        Feed::read(file, move |lines, send| {
            list::read(lines, &layout, |entry| {
                let bytes = match &entry.item {
                    Ok(Item::Url(text)) | Err(text) => text.len(),
                    Ok(Item::Job(job)) => job.len(),
                };
                send(entry, bytes)
            })
        })
    }
}

/// Takes an item and its size, and waits while the reader is too far ahead.
pub(super) type Sender<'a, T> = &'a mut dyn FnMut(T, usize) -> Result<()>;

impl<T: Send + 'static> Feed<T> {
    pub fn read(
        file: &Path,
        parse: impl FnOnce(Input, Sender<'_, T>) -> Result<()> + Send + 'static,
    ) -> Result<(Feed<T>, Progress)> {
        let (input, name, length): (Box<dyn Read + Send>, _, _) = if file == Path::new("-") {
            (Box::new(io::stdin()), "standard input".into(), None)
        } else {
            let name = file.display().to_string();
            let file = File::open(file).with_context(|| format!("cannot read {name}"))?;
            let length = file.metadata().ok().filter(|about| about.is_file());
            (Box::new(file), name, length.map(|about| about.len()))
        };
        let progress = Progress { name: Some(name.as_str().into()), ..Progress::new(length) };
        let input = progress.bar.wrap_read(input);
        let feed = Feed::spawn(move |send| {
            let lines = Lines::decode(input).map_err(Into::into);
            lines.and_then(|lines| parse(lines, send)).context(format!("cannot read {name}"))
        });
        Ok((feed, progress))
    }

    fn spawn(produce: impl FnOnce(Sender<'_, T>) -> Result<()> + Send + 'static) -> Feed<T> {
        let (sender, items) = mpsc::channel(AHEAD_ITEMS);
        let room = Arc::new(Semaphore::new(AHEAD_BYTES));
        let (runtime, shared_room) = (Handle::current(), room.clone());
        thread::spawn(move || {
            let ended = produce(&mut |item, bytes| {
                let bytes = bytes.min(AHEAD_BYTES);
                runtime.block_on(async {
                    shared_room.acquire_many(bytes as u32).await?.forget();
                    sender.send(Ok((item, bytes))).await.map_err(|_| anyhow!("nobody is reading"))
                })
            });
            if let Err(error) = ended {
                let _ = sender.blocking_send(Err(error));
            }
        });
        Feed { items, room, failure: None }
    }

    /// What has been read so far, without waiting to fill the batch. `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<T>>> {
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        let mut next = self.items.recv().await;
        while let Some(read) = next.take() {
            match read {
                Ok((item, bytes)) => {
                    batch.push(item);
                    batch_bytes += bytes;
                }
                Err(error) => self.failure = Some(error),
            }
            if batch.len() < BATCH_ITEMS && batch_bytes < BATCH_BYTES {
                next = self.items.try_recv().ok();
            }
        }
        self.room.add_permits(batch_bytes);
        if batch.is_empty() { self.failure.take().map_or(Ok(None), Err) } else { Ok(Some(batch)) }
    }

    pub fn batches(self) -> impl Stream<Item = Result<Vec<T>>> + Unpin {
        Box::pin(stream::try_unfold(self, |mut feed| async {
            Ok(feed.next().await?.map(|batch| (batch, feed)))
        }))
    }
}

impl Progress {
    /// A bar if the `length` is known, else a spinner.
    pub fn new(length: Option<u64>) -> Progress {
        let (bar, look) = match length {
            Some(length) => (ProgressBar::new(length), "{bar:30} {percent:>3}% {eta:>4}  {msg}"),
            None => (ProgressBar::new_spinner(), "{spinner} {msg}"),
        };
        let style = ProgressStyle::with_template(look);
        let bar = bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Progress { bar: bar.with_finish(ProgressFinish::AndClear), name: None }
    }

    pub fn show(&self, tally: &impl ToString) {
        self.bar.set_message(tally.to_string());
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    /// Prints without tearing the bar.
    pub fn aside<R>(&self, print: impl FnOnce() -> R) -> R {
        self.bar.suspend(print)
    }

    /// As in "seeds.csv:12", or "URL 2" of the command line.
    pub fn place(&self, line: u64) -> String {
        self.name.as_ref().map_or_else(|| format!("URL {line}"), |name| format!("{name}:{line}"))
    }

    pub fn complain(&self, line: u64, cause: &str) {
        self.aside(|| note(&format!("{}: {cause}", self.place(line))));
    }
}
