//! Converts `tracing` spans to OpenTelemetry spans, and writes them to the span store.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, SystemTime};

use jiff::Timestamp;
use opentelemetry::trace::{self, SpanId, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::error::{OTelSdkError, OTelSdkResult};
use opentelemetry_sdk::trace::{Sampler, SdkTracerProvider, SpanData, SpanProcessor};
use tracing_subscriber::layer::SubscriberExt;

use crate::{Attributes, SANDBOX, Span, SpanEvent, SpanKind, SpanLink, SpanStore, Status};

/// Spans that start and end within this time share one transaction.
const GATHER: Duration = Duration::from_millis(100);

enum Job {
    Write(Box<Span>),
    Flush(Sender<Result<(), String>>),
    Observe(Observer),
}

type Observer = Box<dyn FnMut(&str) + Send>;

/// Records this process's spans, on a thread of its own.
#[derive(Clone, Debug)]
pub struct Recorder(Sender<Job>);

impl Recorder {
    /// Installs a recorder as the global `tracing` subscriber. The database is opened when the first span arrives.
    pub fn install(database: PathBuf) -> Self {
        let (recorder, subscriber) = Self::subscriber(database);
        // A program that embeds belay may have a subscriber of its own, and keeps it.
        let _ = tracing::subscriber::set_global_default(subscriber);
        recorder
    }

    fn subscriber(database: PathBuf) -> (Self, impl tracing::Subscriber + Send + Sync) {
        let (sender, jobs) = channel();
        std::thread::spawn(move || write_spans(&database, &jobs));
        let recorder = Self(sender);
        let provider = SdkTracerProvider::builder()
            // The caller's sampling decision applies to the caller's collector. belay's timeline needs every span.
            .with_sampler(Sampler::AlwaysOn)
            .with_span_processor(recorder.clone())
            .build();
        let layer = tracing_opentelemetry::layer()
            .with_tracer(provider.tracer("belay"))
            .with_location(false)
            .with_threads(false)
            .with_target(false)
            .with_tracked_inactivity(false);
        // Record only belay's spans. Libraries create spans too, and secrets in those spans are not masked.
        let own = tracing_subscriber::filter::filter_fn(|span| span.target().starts_with("belay"));
        (recorder, tracing_subscriber::registry().with(own).with(layer))
    }

    /// Calls `observer` once for each sandbox that later spans name. The calls are made on the recorder's thread.
    pub fn observe(&self, observer: impl FnMut(&str) + Send + 'static) {
        let _ = self.0.send(Job::Observe(Box::new(observer)));
    }

    /// Waits until every span so far is stored, and reports the first write that failed since the last call.
    pub fn flush(&self) -> Result<(), String> {
        let (reply, outcome) = channel();
        let _ = self.0.send(Job::Flush(reply));
        outcome.recv().unwrap_or_else(|_| Err("the span writer has stopped".to_owned()))
    }

    fn record(&self, data: SpanData, ended: bool) {
        // A stopped writer is reported by `flush`.
        let _ = self.0.send(Job::Write(Box::new(convert(data, ended))));
    }
}

impl SpanProcessor for Recorder {
    fn on_start(&self, span: &mut opentelemetry_sdk::trace::Span, _: &Context) {
        if let Some(data) = span.exported_data() {
            self.record(data, false);
        }
    }

    fn on_end(&self, span: SpanData) {
        self.record(span, true);
    }

    fn force_flush(&self) -> OTelSdkResult {
        self.flush().map_err(OTelSdkError::InternalFailure)
    }

    fn shutdown_with_timeout(&self, _: Duration) -> OTelSdkResult {
        self.force_flush()
    }
}

fn write_spans(database: &std::path::Path, jobs: &Receiver<Job>) {
    let mut store = None;
    let mut failure = None;
    let (mut observer, mut named) = (None::<Observer>, HashSet::new());
    while let Ok(first) = jobs.recv() {
        // Open the store early, while the traced work is still running. A failure to open it is reported below.
        if matches!(first, Job::Write(_)) {
            store = store.or_else(|| SpanStore::open(database).ok());
        }
        let deadline = std::time::Instant::now() + GATHER;
        let later = std::iter::from_fn(|| {
            jobs.recv_timeout(deadline.checked_duration_since(std::time::Instant::now())?).ok()
        });
        let mut batch = Vec::new();
        let mut flush = None;
        for job in std::iter::once(first).chain(later) {
            match job {
                Job::Write(span) => batch.push(*span),
                Job::Observe(new) => observer = Some(new),
                Job::Flush(reply) => {
                    flush = Some(reply);
                    break;
                }
            }
        }
        if !batch.is_empty() {
            let opened = store.take().map_or_else(|| SpanStore::open(database), Ok);
            if let Err(error) = opened.and_then(|opened| store.insert(opened).put(&batch)) {
                failure.get_or_insert(error.to_string());
            }
        }
        if let Some(observer) = &mut observer {
            let sandboxes = batch.iter().filter_map(|span| span.attributes.get(SANDBOX)?.as_str());
            sandboxes.filter(|&name| named.insert(name.to_owned())).for_each(observer);
        }
        if let Some(reply) = flush {
            let _ = reply.send(failure.take().map_or(Ok(()), Err));
        }
    }
}

fn convert(data: SpanData, ended: bool) -> Span {
    let time = |time: SystemTime| Timestamp::try_from(time).unwrap_or_default();
    let (status, status_message) = match data.status {
        trace::Status::Unset => (Status::Unset, None),
        trace::Status::Ok => (Status::Ok, None),
        trace::Status::Error { description } => (Status::Error, Some(description.into_owned())),
    };
    let event = |event: trace::Event| SpanEvent {
        name: event.name.into_owned(),
        time: time(event.timestamp),
        attributes: attributes(event.attributes),
    };
    let link = |link: trace::Link| SpanLink {
        trace_id: link.span_context.trace_id().to_string(),
        span_id: link.span_context.span_id().to_string(),
        attributes: attributes(link.attributes),
    };
    Span {
        trace_id: data.span_context.trace_id().to_string(),
        span_id: data.span_context.span_id().to_string(),
        parent_span_id: (data.parent_span_id != SpanId::INVALID).then(|| data.parent_span_id.to_string()),
        name: data.name.into_owned(),
        start: time(data.start_time),
        end: ended.then(|| time(data.end_time)),
        status,
        status_message,
        attributes: attributes(data.attributes),
        events: data.events.into_iter().map(event).collect(),
        kind: match data.span_kind {
            trace::SpanKind::Server => SpanKind::Server,
            trace::SpanKind::Client => SpanKind::Client,
            _ => SpanKind::Internal,
        },
        links: data.links.into_iter().map(link).collect(),
        trace_state: Some(data.span_context.trace_state().header()).filter(|state| !state.is_empty()),
        origin: None,
    }
}

fn attributes(pairs: Vec<KeyValue>) -> Attributes {
    let value = |value: opentelemetry::Value| match value {
        opentelemetry::Value::Bool(flag) => flag.into(),
        opentelemetry::Value::I64(number) => number.into(),
        opentelemetry::Value::F64(number) => number.into(),
        other => other.to_string().into(),
    };
    pairs.into_iter().map(|pair| (pair.key.to_string(), value(pair.value))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{TraceContext, mark_failed};

    #[test]
    fn spans_continue_an_unsampled_parent_and_show_while_they_run() {
        let directory = tempfile::tempdir().unwrap();
        let database = directory.path().join("spans.db");
        let (recorder, subscriber) = Recorder::subscriber(database.clone());
        let _installed = tracing::subscriber::set_default(subscriber);
        let parent =
            TraceContext::parse("00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-00", Some("a=1"))
                .unwrap();

        let outer = tracing::info_span!("checkpoint", belay.sandbox = "web");
        parent.adopt(&outer);
        outer.in_scope(|| mark_failed(&tracing::info_span!("sync", pages = 3), "no room"));
        let context = TraceContext::of(&outer).unwrap();
        assert_eq!(context.environment()[1], ("TRACESTATE", "a=1".to_owned()));
        recorder.flush().unwrap();

        let mut store = SpanStore::open(&database).unwrap();
        let spans = store.trace(&parent.trace_id()).unwrap();
        let [running, failed] = &spans[..] else { panic!("{spans:?}") };
        assert_eq!((running.end, running.parent_span_id.clone()), (None, Some(parent.span_id())));
        assert_eq!((failed.status, failed.parent_span_id.clone()), (Status::Error, Some(context.span_id())));
        assert_eq!(failed.attributes.get("pages"), Some(&3.into()));

        drop(outer);
        recorder.flush().unwrap();
        assert!(store.trace(&parent.trace_id()).unwrap()[0].end.is_some());
        assert_eq!(store.traces("web").unwrap()[0].name, "checkpoint");
        store.forget("web").unwrap();
        assert_eq!(store.trace(&parent.trace_id()).unwrap(), []);
    }
}
