//! Between a gate's settings as users write them, and its row.

use crate::{
    coordinator::{
        rules::{parsed_job::not_allowed, settings::Settings},
        store::{Gate, Source, Target},
    },
    protocol::{
        ErrorCode, Refusal, check_name,
        gate::{self, Definition},
        limits,
    },
};

const KEY_HEADER: &str = "x-deduplication-header";
const LANE_HEADER: &str = "x-warrener-lane";

pub(super) fn parse(settings: &Settings, definition: &Definition) -> Result<Gate, Refusal> {
    let Definition { name, to, to_queue, key, fresh_for, lane } = definition;
    gate::check_name(name)?;
    let target = match (to.as_deref(), to_queue.as_deref()) {
        (Some(exchange), None) => {
            check_name("to", exchange)?;
            Target::Exchange(exchange.into())
        }
        (None, Some(queue)) => {
            check_name("to_queue", queue)?;
            if settings.namespace.exchange_to(queue).len() > limits::NAME_BYTES {
                let cure = "`to_queue` is too long a name; bind it to an exchange, and use `to`";
                return Err(Refusal::too_large(cure));
            }
            Target::Queue(queue.into())
        }
        _ => return Err(Refusal::bad("a gate takes one of `to`, an exchange, and `to_queue`")),
    };
    check_target(settings, &target).map_err(|why| Refusal::new(ErrorCode::QueueNotAllowed, why))?;
    let key = source("key", key.as_deref(), KEY_HEADER, &[Source::MessageId, Source::Body])?;
    let lane = source("lane", lane.as_deref(), LANE_HEADER, &[Source::RoutingKey])?;
    Ok(Gate { target, key, fresh_for: *fresh_for, lane, is_removed: false })
}

pub(super) fn check_target(settings: &Settings, target: &Target) -> Result<(), String> {
    match target {
        Target::Exchange(name) | Target::Queue(name) if settings.namespace.owns(name) => {
            Err(format!(
                "`{name}` is the namespace's own; send the gate to an exchange or a queue of yours"
            ))
        }
        Target::Queue(queue) if !settings.allows_queue(queue) => Err(not_allowed(queue)),
        Target::Exchange(exchange) if !settings.allows_exchange(exchange) => Err(format!(
            "the leader may not publish to `{exchange}`; start every coordinator with `--allow-exchange` for it"
        )),
        _ => Ok(()),
    }
}

pub(crate) fn describe(name: &str, row: &Gate) -> Definition {
    let (to, to_queue) = match &row.target {
        Target::Exchange(exchange) => (Some(exchange.to_string()), None),
        Target::Queue(queue) => (None, Some(queue.to_string())),
    };
    let (key, lane) = (Some(word(&row.key)), Some(word(&row.lane)));
    Definition { name: name.into(), to, to_queue, key, fresh_for: row.fresh_for, lane }
}

/// Any header, or one of `others`.
fn source(
    field: &str,
    text: Option<&str>,
    default_header: &str,
    others: &[Source],
) -> Result<Source, Refusal> {
    let Some(text) = text else { return Ok(Source::Header(default_header.into())) };
    if let Some(header) = text.strip_prefix("header:") {
        return check_name(field, header).map(|()| Source::Header(header.into()));
    }
    others.iter().find(|source| word(source) == text).cloned().ok_or_else(|| {
        let words: Vec<_> = others.iter().map(word).collect();
        Refusal::bad(format!("`{field}` is not understood; use header:NAME, {}", words.join(", ")))
    })
}

fn word(source: &Source) -> String {
    match source {
        Source::Header(name) => format!("header:{name}"),
        Source::MessageId => "message-id".into(),
        Source::Body => "body".into(),
        Source::RoutingKey => "routing-key".into(),
    }
}
