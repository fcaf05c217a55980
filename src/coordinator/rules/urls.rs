//! `submit_urls` and `done_urls`: many jobs that differ only in their URLs, parsed once.

use super::{
    Rules,
    calls::READ_AHEAD,
    given::Given,
    receipts::{Seen, first_answer},
    works::Works,
};
use crate::{
    coordinator::store::{Asker, JobResult, Name},
    protocol::{Answer, Each, Job, Json, Refusal, State, check_url, limits},
};

impl Rules {
    pub(super) fn submit_urls(
        &mut self,
        shared: &Json,
        urls: &[String],
        seen: &mut Seen,
    ) -> Result<Answer, Refusal> {
        self.for_each_url(shared, urls, seen, |works, given| {
            // Most of a crawl's links are refused here, and those need no text.
            let work = works.get(given.key);
            if work.state() == State::Done {
                return Ok(works.duplicate(given.key, &work));
            }
            given.text = Job::with_url(shared, &given.job.url);
            given.check(&works.cx, false).and_then(|()| works.submit(given))
        })
    }

    pub(super) fn done_urls(
        &mut self,
        shared: &Json,
        urls: &[String],
        asker: &Asker,
        seen: &mut Seen,
    ) -> Result<Answer, Refusal> {
        self.for_each_url(shared, urls, seen, |works, given| {
            works.done(given.key, Some(given), None, JobResult::None, asker)
        })
    }

    /// The job that `call` is given has each URL in turn, but not in its text.
    fn for_each_url(
        &mut self,
        shared: &Json,
        urls: &[String],
        seen: &mut Seen,
        call: impl Fn(&mut Works, &mut Given) -> Result<Answer, Refusal>,
    ) -> Result<Answer, Refusal> {
        if urls.len() > limits::BATCH_CALLS || urls.len() * shared.len() > limits::BODY_BYTES {
            return Err(Refusal::too_large(
                "a list holds at most 10,000 URLs, and 4 MiB with `shared` counted for each; split it",
            ));
        }
        let (mut given, mut each) = (Given::parse(Job::with_url(shared, "-"))?, Each::default());
        given.check(&self.works.cx, false)?;
        let mut indexes = 0..;
        for some in urls.chunks(READ_AHEAD) {
            // New lanes' names are allocated together, so that they do not fragment the heap.
            let located = Vec::from_iter(some.iter().map(|url| given.job.locate_url::<Name>(url)));
            located.iter().for_each(|(key, _)| self.store().prefetch(key));
            for lane in located.iter().filter_map(|(_, lane)| lane.as_deref()) {
                std::hint::black_box(self.works.scheduler.has_jobs(lane));
            }
            for ((url, (key, lane)), index) in some.iter().zip(located).zip(&mut indexes) {
                (given.key, given.lane) = (key, lane.unwrap_or_default());
                given.job.url.clone_from(url);
                let first = self.repeat(seen.first_answer(index), Some(key), &Asker::default());
                let answer = first.unwrap_or_else(|| {
                    let applied = check_url(url).and_then(|()| call(&mut self.works, &mut given));
                    applied.unwrap_or_else(|refusal| Answer { key: Some(key), ..refusal.into() })
                });
                seen.push(|| first_answer(&answer));
                self.pass_on_updates();
                if each.push(&answer) {
                    self.works.cx.totals.calls += 1;
                    self.works.cx.count_answer(&answer);
                }
            }
        }
        Ok(Answer { each: Some(Box::new(each)), ..Answer::default() })
    }
}
