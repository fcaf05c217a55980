use std::collections::BTreeMap;

use super::*;
use crate::{
    coordinator::store::{KeptJob, Stage},
    protocol::{Json, Span},
};

const THEN: Token = 1_800_000_000_000_000;

fn held(lane: &str, url: &str, token: Token, until: Option<Time>) -> Work {
    let text = format!(r#"{{"url":"{url}","worker":"crawler","ticket":"{token}"}}"#);
    let route = Route { queue: "warrener.work.crawler".into(), lane: lane.into() };
    let job = KeptJob {
        text: Json::from_text(text).unwrap(),
        route,
        priority: 0,
        cost: None,
        is_raw: false,
    };
    let stage = Stage::Held(Box::new(Held { job, until }));
    Work { stage, since: Time(token / 1_000), token, fresh_for: Span::hours(24), history: None }
}

/// Numbers come in any order, and repeat.
fn any_work(rng: &mut fastrand::Rng) -> Work {
    let url: String = (0..rng.usize(..200)).map(|_| rng.choice(['a', 'é', '/']).unwrap()).collect();
    let soon = Time(rng.u64(..99));
    let until = rng.choice([None, None, Some(soon), Some(Time::NEVER)]).unwrap();
    let mut work = held(rng.choice(["", "a"]).unwrap(), &url, THEN + rng.u64(..2_000), until);
    let Stage::Held(held) = &mut work.stage else { unreachable!() };
    (held.job.priority, held.job.cost) = (rng.i8(0..2), rng.bool().then_some(0.5));
    if rng.u8(..4) == 0 {
        (work.since, work.fresh_for) = (Time(rng.u64(..)), Span(rng.u64(..)));
        let history = work.history_mut();
        (history.accepted, history.first_start) = (Some(rng.u64(..)), Some(Time(1)));
        history.retry_until = rng.bool().then(|| Time(rng.u64(..99)));
    }
    work
}

#[test]
fn it_behaves_as_a_map_in_each_of_its_orders() {
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut frontier, mut model) = (Frontier::default(), BTreeMap::<Key, Work>::new());
    for step in 0..12_000 {
        // Many keys begin alike.
        let mut key = Key::MIN;
        (key.0[0], key.0[9]) = (rng.u8(..), rng.u8(..4));
        assert_eq!(frontier.get(&key).as_ref(), model.get(&key));
        assert_eq!(frontier.remove(&key), model.remove(&key));
        if step % 6_000 < 3_000 {
            let work = model.entry(key).or_insert(any_work(&mut rng));
            frontier.insert(key, work, work.paged().unwrap());
        }
        if step % 200 != 0 {
            continue;
        }
        assert!(frontier.keys_after(Some(key)).eq(model.keys().copied().filter(|it| *it > key)));
        assert_eq!(
            frontier.deadline(),
            model.values().map(Work::held_until).min().unwrap_or(Time::NEVER)
        );
        let route = Route { queue: "warrener.work.crawler".into(), lane: "a".into() };
        let in_lane = || model.iter().filter(|(_, work)| work.job().unwrap().route == route);
        let new = in_lane().filter(|(_, work)| work.is_new());
        let first =
            new.map(|(key, it)| (Reverse(it.job().unwrap().priority), it.accepted(), *key)).min();
        assert_eq!(frontier.first_new(&route), first);
        let ordered = BTreeSet::from_iter(in_lane().map(|(key, it)| (it.accepted(), *key)));
        let next = |after| frontier.in_lane(&route.lane, after).next();
        assert!(iter::successors(next(None), |last| next(Some(*last))).eq(ordered.clone()));
        assert!(frontier.in_lane(&route.lane, None).eq(ordered));
        let next =
            |after: Option<&Page>| frontier.pages_after(after.map(Page::end).as_ref()).next();
        let swept = iter::successors(next(None), |last| next(Some(last)))
            .flat_map(|it| it.works().unwrap());
        assert_eq!(swept.collect::<BTreeMap<_, _>>(), model);
    }
    model.keys().for_each(|key| drop(frontier.remove(key)));
    assert!(frontier.bytes == 0 && frontier.sections.is_empty());
    assert_eq!(frontier.keys.prefixes_from(&Key::MIN).count(), 0);
}

#[test]
fn a_waiting_or_delayed_url_of_70_bytes_is_stored_in_100_even_after_most_have_left() {
    for until in [None, Some(Time(THEN / 1_000 + 86_400_000))] {
        let (mut frontier, mut rng) = (Frontier::default(), fastrand::Rng::with_seed(1));
        let key = |number: u64| Key::of("", "", &number.to_string());
        for number in 0..10_000 {
            let path: String = (0..42).map(|_| rng.alphanumeric()).collect();
            let url = format!("https://www.example-shop.com/{path}");
            let work = held("www.example-shop.com", &url[..70], THEN + number * 100_000, until);
            frontier.insert(key(number), &work, work.paged().unwrap());
        }
        assert!(frontier.bytes <= 100 * 10_000, "{}", frontier.bytes);
        (0..10_000).filter(|number| number % 20 > 0).for_each(|it| drop(frontier.remove(&key(it))));
        assert!(frontier.bytes <= 120 * 500, "{}", frontier.bytes);
    }
}
