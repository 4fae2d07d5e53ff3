//! Spans for belay: W3C trace context in and out, their storage, and OTLP.
//!
//! Code creates ordinary `tracing` spans. A [`Recorder`] turns them into OpenTelemetry spans and writes them to a
//! [`SpanStore`], first when they start and again when they end. A [`TraceContext`] carries a span's ids to another
//! process. A [`Receiver`] accepts spans from other programs, and belay exports spans to a [`Collector`]. This crate
//! knows sandboxes only as the value of the `belay.sandbox` attribute.

mod attributes;
mod context;
mod database;
mod otlp;
mod recorder;
mod span;
mod store;

pub use attributes::Attributes;
pub use context::{TraceContext, mark_failed};
pub use database::open_database;
pub use otlp::{Batch, Collector, Encoding, Protocol, Receiver, read_file};
pub use recorder::Recorder;
pub use span::{Origin, Span, SpanEvent, SpanKind, SpanLink, Status, TraceSummary};
pub use store::{Error, SpanStore};

/// A trace is listed under every sandbox that one of belay's own spans names in this attribute.
const SANDBOX: &str = "belay.sandbox";
/// The attribute that holds the id of the checkpoint that a span created or moved to.
pub const CHECKPOINT: &str = "belay.checkpoint";
/// Marks a provisional span: one that had to end when its process exited, although the operation was still running.
const PROVISIONAL: &str = "belay.provisional";
/// Marks a span whose end time also becomes the end of its provisional parent. The grandparent is extended to last at
/// least as long.
const PROLONGS: &str = "belay.prolongs";
