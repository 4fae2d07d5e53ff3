use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::Attributes;

/// A stored span. Ids are lower-case hex.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Span {
    pub trace_id: String,
    pub span_id: String,
    pub parent_span_id: Option<String>,
    pub name: String,
    pub start: Timestamp,
    /// `None` while it runs.
    pub end: Option<Timestamp>,
    pub status: Status,
    /// Why it failed.
    pub status_message: Option<String>,
    pub attributes: Attributes,
    pub events: Vec<SpanEvent>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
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
    /// The name of its first span.
    pub name: String,
    pub start: Timestamp,
    pub duration_ms: f64,
    pub spans: u64,
}
