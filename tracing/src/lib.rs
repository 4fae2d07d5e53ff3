//! Spans for belay: W3C trace context in and out, their storage, and OTLP.
//!
//! Code makes ordinary `tracing` spans. A [`Recorder`] turns them into OpenTelemetry spans and writes them to
//! a [`SpanStore`], first when they start and again when they end. A [`TraceContext`] carries a span to
//! another process. A [`Receiver`] takes the spans of other programs, and a [`Collector`] is sent belay's.
//! This crate knows sandboxes only as the value of the `belay.sandbox` attribute.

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
/// The id of the checkpoint that a span made or went to.
pub const CHECKPOINT: &str = "belay.checkpoint";
/// Marks a span that had to end with its process, before what it stands for did.
const PROVISIONAL: &str = "belay.provisional";
/// Marks the span that ends its provisional parent. The grandparent lasts at least as long.
const PROLONGS: &str = "belay.prolongs";
