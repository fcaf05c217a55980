//! A caller with no client library: lapin and JSON.

use std::{
    collections::{HashMap, VecDeque},
    sync::{Arc, Condvar, Mutex},
    time::{Duration, Instant},
};

use futures_util::StreamExt;
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, options::*, types::FieldTable,
};
use serde_json::{Value, json};

use super::{PATIENCE, block_on, eventually, wait::IO, with};

const RESEND_AFTER: Duration = Duration::from_secs(5);

/// Dropping it closes its connection, which to a coordinator is its death.
pub struct Caller {
    pub connection: Connection,
    /// Confirms are on.
    pub channel: Channel,
    pub reply_queue: String,
    namespace: String,
    mail: Arc<(Mutex<Mail>, Condvar)>,
}

#[derive(Default)]
struct Mail {
    answers: HashMap<String, VecDeque<Value>>,
    notices: VecDeque<Value>,
    deliveries: VecDeque<Delivery>,
}

/// A message from a queue that the caller consumes.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub tag: u64,
    pub routing_key: String,
    pub properties: BasicProperties,
    pub body: Vec<u8>,
}

/// A delivery whose `start` was answered with `run`.
#[derive(Debug)]
pub struct Run {
    pub tag: u64,
    pub job: Value,
    pub answer: Value,
}

impl Delivery {
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).expect("the delivery is JSON")
    }
}

impl Caller {
    pub fn connect(url: &str, namespace: &str) -> Caller {
        Caller::try_connect(url, namespace).unwrap()
    }

    pub fn try_connect(url: &str, namespace: &str) -> lapin::Result<Caller> {
        let reply_queue = format!("{namespace}.reply.{:016x}", fastrand::u64(..));
        let opening = async {
            let (properties, io) =
                (ConnectionProperties::default(), async_rs::Runtime::tokio_current());
            let connection = Connection::connect_with_runtime(url, properties, io).await?;
            let channel = connection.create_channel().await?;
            channel.confirm_select(ConfirmSelectOptions::default()).await?;
            let exclusive = QueueDeclareOptions { exclusive: true, ..Default::default() };
            channel
                .queue_declare(reply_queue.as_str().into(), exclusive, FieldTable::default())
                .await?;
            lapin::Result::Ok((connection, channel))
        };
        // lapin can wait for ever if the node is killed meanwhile.
        let opened = block_on(async { tokio::time::timeout(PATIENCE / 4, opening).await });
        let (connection, channel) = opened.map_err(std::io::Error::from)??;
        let namespace = namespace.into();
        let caller = Caller { connection, channel, reply_queue, namespace, mail: Arc::default() };
        caller.try_hear_answers_on(&caller.reply_queue)?;
        Ok(caller)
    }

    /// Takes answers from one more queue, such as `amq.rabbitmq.reply-to`.
    pub fn hear_answers_on(&self, queue: &str) {
        self.try_hear_answers_on(queue).unwrap();
    }

    fn try_hear_answers_on(&self, queue: &str) -> lapin::Result<()> {
        self.listen(queue, true, FieldTable::default(), |mail, delivery| {
            match delivery.properties.correlation_id() {
                Some(id) => {
                    mail.answers.entry(id.to_string()).or_default().push_back(delivery.json())
                }
                None if delivery.body.is_empty() => {}
                None => mail.notices.push_back(delivery.json()),
            }
        })
    }

    /// Publishes as is, and waits for the confirm.
    pub fn publish(
        &self,
        exchange: &str,
        routing_key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) {
        self.try_publish(exchange, routing_key, body, properties).unwrap();
    }

    pub fn try_publish(
        &self,
        exchange: &str,
        routing_key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) -> lapin::Result<()> {
        let (exchange, key, options) = (exchange.into(), routing_key.into(), Default::default());
        block_on(async {
            self.channel
                .basic_publish(exchange, key, options, body, properties)
                .await?
                .await
                .map(drop)
        })
    }

    /// `reply_to` and `correlation_id`, as a call needs them.
    pub fn properties(&self, id: &str) -> BasicProperties {
        BasicProperties::default()
            .with_reply_to(self.reply_queue.as_str().into())
            .with_correlation_id(id.into())
    }

    /// Sends any bytes as a call, and returns its correlation id.
    pub fn send_raw(&self, body: &[u8]) -> String {
        let id = format!("{:016x}", fastrand::u64(..));
        self.publish(&self.namespace, "rpc", body, self.properties(&id));
        id
    }

    /// Sends a call or a batch, and returns its correlation id.
    pub fn send(&self, call: &Value) -> String {
        self.send_raw(call.to_string().as_bytes())
    }

    pub fn resend(&self, id: &str, call: &Value) {
        self.publish(&self.namespace, "rpc", call.to_string().as_bytes(), self.properties(id));
    }

    /// The next answer with that correlation id.
    #[track_caller]
    pub fn answer(&self, id: &str) -> Value {
        self.answer_within(id, PATIENCE).expect("an answer")
    }

    pub fn answer_within(&self, id: &str, limit: Duration) -> Option<Value> {
        self.wait(limit, |mail| mail.answers.get_mut(id)?.pop_front())
    }

    /// The first answer to a call or a batch, which is resent as the protocol asks.
    #[track_caller]
    pub fn call(&self, call: Value) -> Value {
        self.call_on(&self.namespace, &call).unwrap()
    }

    /// The same, on the operators' exchange.
    #[track_caller]
    pub fn admin(&self, call: Value) -> Value {
        self.call_on(&format!("{}.admin", self.namespace), &call).unwrap()
    }

    /// `None` if the connection is lost first.
    #[track_caller]
    pub fn try_call(&self, call: &Value) -> Option<Value> {
        self.call_on(&self.namespace, call).ok()
    }

    #[track_caller]
    fn call_on(&self, exchange: &str, call: &Value) -> lapin::Result<Value> {
        let (id, body) = (format!("{:016x}", fastrand::u64(..)), call.to_string());
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            self.try_publish(exchange, "rpc", body.as_bytes(), self.properties(&id))?;
            if let Some(answer) = self.answer_within(&id, RESEND_AFTER) {
                return Ok(answer);
            }
        }
        panic!("no answer to {body:.200}");
    }

    /// Calls, and asserts the answer's status.
    #[track_caller]
    pub fn expect(&self, status: &str, call: Value) -> Value {
        let answer = self.call(call.clone());
        assert_eq!(answer["status"], status, "{:.200} got {answer}", call.to_string());
        answer
    }

    /// [`expect`](Caller::expect), with no resend, for a call that would be journalled twice.
    #[track_caller]
    pub fn expect_once(&self, status: &str, call: Value) {
        let answer = self.answer(&self.send(&call));
        assert_eq!(answer["status"], status, "{call} got {answer}");
    }

    /// [`expect`](Caller::expect), for a call that takes only a job.
    #[track_caller]
    pub fn ask(&self, op: &str, job: &Value, status: &str) -> Value {
        self.expect(status, json!({"op": op, "job": job}))
    }

    #[track_caller]
    pub fn ping(&self) -> Value {
        self.expect("ok", json!({"op": "ping"}))
    }

    #[track_caller]
    pub fn state(&self, job: &Value) -> String {
        self.ask("inspect", job, "ok")["state"].as_str().unwrap().into()
    }

    #[track_caller]
    pub fn await_state(&self, job: &Value, state: &str) {
        eventually(&format!("{job} is {state}"), || self.state(job) == state);
    }

    /// The `overview` that `status` answers with.
    #[track_caller]
    pub fn overview(&self) -> Value {
        self.admin(json!({"op": "status"}))["overview"].take()
    }

    /// Has the events of `NS.events` that match `topic` arrive as notices.
    pub fn subscribe(self, topic: &str) -> Caller {
        let (queue, events) = (self.reply_queue.as_str(), format!("{}.events", self.namespace));
        let (options, arguments) = Default::default();
        block_on(self.channel.queue_bind(
            queue.into(),
            events.into(),
            topic.into(),
            options,
            arguments,
        ))
        .unwrap();
        self
    }

    /// The next event on the reply queue that is not a probe.
    #[track_caller]
    pub fn notice(&self) -> Value {
        self.notice_within(PATIENCE).expect("a notice")
    }

    pub fn notice_within(&self, limit: Duration) -> Option<Value> {
        self.wait(limit, |mail| mail.notices.pop_front())
    }

    /// Declares a worker's queue through the coordinator, and consumes it.
    #[track_caller]
    pub fn work_as(self, worker: &str, prefetch: u16) -> Caller {
        let declared = self.expect("ok", json!({"op": "declare", "worker": worker}));
        self.consume(declared["queue"].as_str().unwrap(), prefetch, FieldTable::default());
        self
    }

    /// Declares a kind through the coordinator, and binds to its exchange, so that it may `take`.
    #[track_caller]
    pub fn bound_to(self, worker: &str) -> Caller {
        self.try_bind_to(worker).unwrap();
        self
    }

    #[track_caller]
    pub fn try_bind_to(&self, worker: &str) -> lapin::Result<()> {
        let declared = self.expect("ok", json!({"op": "declare", "worker": worker}));
        let (queue, exchange) = (|| self.reply_queue.as_str().into(), declared["queue"].as_str());
        let (channel, (options, arguments)) = (self.spare_channel(), Default::default());
        block_on(channel.queue_bind(queue(), exchange.unwrap().into(), queue(), options, arguments))
    }

    pub fn consume(&self, queue: &str, prefetch: u16, arguments: FieldTable) {
        block_on(self.channel.basic_qos(prefetch, BasicQosOptions::default())).unwrap();
        self.listen(queue, false, arguments, |mail, delivery| mail.deliveries.push_back(delivery))
            .unwrap();
    }

    #[track_caller]
    pub fn take(&self) -> Delivery {
        self.take_within(PATIENCE).expect("a delivery")
    }

    pub fn take_within(&self, limit: Duration) -> Option<Delivery> {
        self.wait(limit, |mail| mail.deliveries.pop_front())
    }

    pub fn ack(&self, tag: u64) {
        block_on(self.channel.basic_ack(tag, BasicAckOptions::default())).unwrap();
    }

    /// Takes deliveries until one may run.
    #[track_caller]
    pub fn begin(&self) -> Run {
        loop {
            let delivery = self.take();
            let job = delivery.json();
            let answer = self.call(json!({"op": "start", "job": job}));
            match answer["status"].as_str() {
                Some("run") => return Run { tag: delivery.tag, job, answer },
                Some("skip" | "held") => self.ack(delivery.tag),
                _ => panic!("start got {answer}"),
            }
        }
    }

    /// Reports with `op` and more `fields`, expects `ok`, and acks.
    #[track_caller]
    pub fn report(&self, run: &Run, op: &str, fields: Value) -> Value {
        let call = json!({"op": op, "job": run.job, "token": run.answer["token"]});
        let answer = self.expect("ok", with(call, fields));
        self.ack(run.tag);
        answer
    }

    /// How many messages are ready in a queue, or `None` if there is no such queue.
    pub fn depth(&self, queue: &str) -> Option<u32> {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let channel = self.spare_channel();
        let declared =
            block_on(channel.queue_declare(queue.into(), passive, FieldTable::default()));
        declared.ok().map(|queue| queue.message_count())
    }

    /// Unlike [`depth`](Caller::depth), this sees another connection's exclusive queue too.
    pub fn exists(&self, queue: &str) -> bool {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        let channel = self.spare_channel();
        let declared =
            block_on(channel.queue_declare(queue.into(), passive, FieldTable::default()));
        !declared.is_err_and(|error| error.to_string().contains("NOT_FOUND"))
    }

    /// Declares a durable queue.
    pub fn declare(&self, queue: &str, arguments: FieldTable) {
        let durable = QueueDeclareOptions::durable();
        block_on(self.spare_channel().queue_declare(queue.into(), durable, arguments)).unwrap();
    }

    pub fn delete(&self, queue: &str) {
        block_on(self.spare_channel().queue_delete(queue.into(), Default::default())).unwrap();
    }

    /// A channel for a request that the broker may refuse, which closes it.
    pub fn spare_channel(&self) -> Channel {
        block_on(self.connection.create_channel()).unwrap()
    }

    fn listen(
        &self,
        queue: &str,
        no_ack: bool,
        arguments: FieldTable,
        file: fn(&mut Mail, Delivery),
    ) -> lapin::Result<()> {
        let options = BasicConsumeOptions { no_ack, ..Default::default() };
        let consume = self.channel.basic_consume(queue.into(), "".into(), options, arguments);
        let (mut consumer, mail) = (block_on(consume)?, self.mail.clone());
        IO.spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                let delivery = Delivery {
                    tag: delivery.delivery_tag,
                    routing_key: delivery.routing_key.to_string(),
                    properties: delivery.properties,
                    body: delivery.data,
                };
                file(&mut mail.0.lock().unwrap(), delivery);
                mail.1.notify_all();
            }
        });
        Ok(())
    }

    fn wait<T>(&self, limit: Duration, mut find: impl FnMut(&mut Mail) -> Option<T>) -> Option<T> {
        let mut found = None;
        let missing = |mail: &mut Mail| {
            found = find(mail);
            found.is_none()
        };
        drop(self.mail.1.wait_timeout_while(self.mail.0.lock().unwrap(), limit, missing).unwrap());
        found
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        // A blocked or stalled connection never hears the broker's goodbye.
        let close = self.connection.close(200, "goodbye".into());
        let _ = block_on(async { tokio::time::timeout(Duration::from_secs(2), close).await });
    }
}
