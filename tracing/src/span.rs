//! The data types of stored spans and traces.
use std::sync::Arc;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Attributes;

/// A stored span. Ids are lower-case hex.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub trace_id: String,
    pub span_id: String,
    pub parent_span_id: Option<String>,
    pub name: String,
    pub start: Timestamp,
    /// `None` while the span is running.
    pub end: Option<Timestamp>,
    pub status: Status,
    /// Why the operation failed.
    pub status_message: Option<String>,
    pub attributes: Attributes,
    pub events: Vec<SpanEvent>,
    pub kind: SpanKind,
    pub links: Vec<SpanLink>,
    /// W3C `tracestate`.
    pub trace_state: Option<String>,
    /// The program that sent the span. `None` for belay's own spans.
    pub origin: Option<Arc<Origin>>,
}

/// The program that sent a span.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Origin {
    pub resource: Attributes,
    /// The instrumentation library that created the span.
    pub scope: String,
    pub scope_version: String,
}

impl Span {
    /// The name of the service that sent the span. `None` for belay's own spans.
    pub fn service(&self) -> Option<&str> {
        let name = self.origin.as_ref()?.resource.get("service.name");
        Some(name.and_then(serde_json::Value::as_str).unwrap_or("unknown_service"))
    }
}

/// The kind of a span. The discriminants are the numbers that OTLP uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SpanKind {
    #[default]
    Internal = 1,
    Server,
    Client,
    Producer,
    Consumer,
}

impl SpanKind {
    pub(crate) fn numbered(number: i32) -> Self {
        let others = [Self::Server, Self::Client, Self::Producer, Self::Consumer];
        others.into_iter().find(|kind| *kind as i32 == number).unwrap_or_default()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct SpanLink {
    pub trace_id: String,
    pub span_id: String,
    pub attributes: Attributes,
}

impl Status {
    pub(crate) fn numbered(number: i32) -> Self {
        [Self::Ok, Self::Error].into_iter().find(|status| *status as i32 == number).unwrap_or_default()
    }
}

/// The outcome of a span. The discriminants are the numbers that OTLP uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    #[default]
    Unset,
    Ok,
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SpanEvent {
    pub name: String,
    pub time: Timestamp,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TraceSummary {
    pub trace_id: String,
    /// The name of the trace's first span.
    pub name: String,
    pub start: Timestamp,
    pub duration_ms: f64,
    pub spans: u64,
}
