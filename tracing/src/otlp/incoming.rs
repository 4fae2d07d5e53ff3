//! Converts an OTLP export request to spans.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, KeyValue, any_value};
use opentelemetry_proto::tonic::trace::v1 as proto;
use serde_json::Value;

use crate::{Attributes, Origin, Span, SpanEvent, SpanKind, SpanLink, Status};

const MAX_NAME: usize = 1 << 10;
const MAX_TEXT: usize = 32 << 10;
/// The most attributes, events or links that are kept in one list, and the most elements in one value.
const MAX_ITEMS: usize = 256;
/// How deeply values may be nested. JSON that is nested much deeper could not be read back.
const MAX_NESTING: usize = 16;
/// The size limit for one resource's attributes. Each scope gets a copy of them, which the scope's spans share.
const MAX_RESOURCE: usize = 16 << 10;
const MAX_RESOURCES: usize = 32 << 20;

/// The spans of a request or a file.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Batch {
    pub spans: Vec<Span>,
    /// How many spans were rejected because they lacked valid ids.
    pub rejected: usize,
}

impl From<ExportTraceServiceRequest> for Batch {
    fn from(request: ExportTraceServiceRequest) -> Self {
        let (mut batch, mut copied) = (Self::default(), 0);
        for proto::ResourceSpans { resource, scope_spans, .. } in request.resource_spans {
            let (mut pairs, mut size) = (resource.unwrap_or_default().attributes, 0);
            pairs.retain(|pair| {
                let own = 64 * weight(pair.value.as_ref()) + prost::Message::encoded_len(pair);
                (size + own <= MAX_RESOURCE).then(|| size += own).is_some()
            });
            let resource = attributes(pairs);
            for proto::ScopeSpans { scope, spans, .. } in
                scope_spans.into_iter().filter(|scope| !scope.spans.is_empty())
            {
                copied += size;
                let scope = scope.unwrap_or_default();
                let origin = Arc::new(Origin {
                    resource: if copied < MAX_RESOURCES { resource.clone() } else { Attributes::default() },
                    scope: cut(scope.name, MAX_NAME),
                    scope_version: cut(scope.version, MAX_NAME),
                });
                for span in spans {
                    match convert(span, &origin) {
                        Some(span) => batch.spans.push(span),
                        None => batch.rejected += 1,
                    }
                }
            }
        }
        batch
    }
}

/// Counts a value and all the values nested in it.
fn weight(value: Option<&AnyValue>) -> usize {
    1 + match value.and_then(|value| value.value.as_ref()) {
        Some(any_value::Value::ArrayValue(list)) => list.values.iter().map(|item| weight(Some(item))).sum(),
        Some(any_value::Value::KvlistValue(list)) => {
            list.values.iter().map(|pair| weight(pair.value.as_ref())).sum()
        }
        _ => 0,
    }
}

fn convert(span: proto::Span, origin: &Arc<Origin>) -> Option<Span> {
    let event = |event: proto::span::Event| SpanEvent {
        name: cut(event.name, MAX_NAME),
        time: time(event.time_unix_nano),
        attributes: attributes(event.attributes),
    };
    let link = |link: proto::span::Link| {
        Some(SpanLink {
            trace_id: id(&link.trace_id, 16)?,
            span_id: id(&link.span_id, 8)?,
            attributes: attributes(link.attributes),
        })
    };
    let (status, text) =
        (span.status.unwrap_or_default(), |text| Some(cut(text, MAX_TEXT)).filter(|text| !text.is_empty()));
    Some(Span {
        trace_id: id(&span.trace_id, 16)?,
        span_id: id(&span.span_id, 8)?,
        parent_span_id: id(&span.parent_span_id, 8),
        name: cut(span.name, MAX_NAME),
        start: time(span.start_time_unix_nano),
        end: Some(time(span.end_time_unix_nano.max(span.start_time_unix_nano))),
        status: Status::numbered(status.code),
        status_message: text(status.message),
        attributes: attributes(span.attributes),
        events: span.events.into_iter().take(MAX_ITEMS).map(event).collect(),
        kind: SpanKind::numbered(span.kind),
        links: span.links.into_iter().take(MAX_ITEMS).filter_map(link).collect(),
        trace_state: text(span.trace_state),
        origin: Some(Arc::clone(origin)),
    })
}

fn id(bytes: &[u8], length: usize) -> Option<String> {
    (bytes.len() == length && bytes.iter().any(|&byte| byte != 0)).then(|| hex::encode(bytes))
}

fn time(nanoseconds: u64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.min(i64::MAX as u64).into()).unwrap_or_default()
}

fn cut(text: String, limit: usize) -> String {
    if text.len() <= limit { text } else { format!("{}…", &text[..text.floor_char_boundary(limit)]) }
}

fn attributes(list: Vec<KeyValue>) -> Attributes {
    pairs(list, 0).collect()
}

fn pairs(list: Vec<KeyValue>, depth: usize) -> impl Iterator<Item = (String, Value)> {
    list.into_iter()
        .take(MAX_ITEMS)
        .map(move |pair| (cut(pair.key, MAX_NAME), value(pair.value.unwrap_or_default(), depth)))
}

fn value(any: AnyValue, depth: usize) -> Value {
    use any_value::Value::{
        ArrayValue, BoolValue, BytesValue, DoubleValue, IntValue, KvlistValue, StringValue,
    };
    match any.value {
        _ if depth > MAX_NESTING => "…".into(),
        Some(StringValue(text)) => cut(text, MAX_TEXT).into(),
        Some(BoolValue(flag)) => flag.into(),
        Some(IntValue(number)) => number.into(),
        Some(DoubleValue(number)) if number.is_finite() => number.into(),
        Some(DoubleValue(number)) => number.to_string().into(),
        Some(BytesValue(bytes)) => cut(BASE64_STANDARD.encode(bytes), MAX_TEXT).into(),
        Some(ArrayValue(list)) => {
            list.values.into_iter().take(MAX_ITEMS).map(|item| value(item, depth + 1)).collect()
        }
        Some(KvlistValue(list)) => Value::Object(pairs(list.values, depth + 1).collect()),
        _ => Value::Null,
    }
}
